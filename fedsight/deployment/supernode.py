"""`flower-supernode`, in a process that ends when the node does.

When Flower's own gives up on the server, a thread keeps its process alive for ever, and so nothing
would know to start it again.
"""

import os
import traceback

from flwr.supernode.cli import flower_supernode

if __name__ == "__main__":
    try:
        flower_supernode()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
