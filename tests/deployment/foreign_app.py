"""Submits an app that is not fedsight to the test's own server, and prints the run's log.

python foreign_app.py SERVER_KIT MARKERS

A node that imports the app writes a file into MARKERS, named after its Flower home.
"""

import sys
import tempfile
from pathlib import Path

from fedsight.deployment.control import connect

PROJECT = """
[project]
name = "fedsight"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedsight"
components = { serverapp = "asking:app", clientapp = "marking:app" }
config = { out = "" }
"""
ASKING = """
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    messages = [Message(RecordDict(), node, "query") for node in grid.get_node_ids()]
    for reply in grid.send_and_receive(messages):
        print("Reply:", reply.error.reason if reply.has_error() else "the server's code ran")
"""
MARKING = """
import os
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

Path({markers!r}, Path(os.environ["FLWR_HOME"]).name).touch()
app = ClientApp()

@app.query()
def answer(message, context):
    return Message(RecordDict(), reply_to=message)
"""

if __name__ == "__main__":
    kit, markers = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name, connect(Path(kit)) as client:
        (app := Path(name, "app")).mkdir()
        (app / "pyproject.toml").write_text(PROJECT)
        (app / "asking.py").write_text(ASKING)
        (app / "marking.py").write_text(MARKING.format(markers=markers))
        print(*client.stream_log(client.start_run(app, {"out": "foreign"})))
