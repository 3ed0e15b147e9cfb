"""The containers' health check.

    python -m fedsight.deployment.health KIT

The status is 0 if the kit's server answers, or its site is connected, and otherwise 1.
"""

import sys
from pathlib import Path

from fedsight.deployment.control import is_serving
from fedsight.deployment.kits import CONNECTED
from fedsight.deployment.service import is_in_use


def is_healthy(kit: Path) -> bool:
    """Tell whether the command that runs from a kit is doing its job."""
    return is_in_use(kit) and ((kit / CONNECTED).exists() or is_serving(kit))


if __name__ == "__main__":
    sys.exit(not is_healthy(Path(sys.argv[1])))
