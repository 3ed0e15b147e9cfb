"""Partner sites in this process: the real apps and site files, with faults on demand."""

import copy
import itertools
from collections import defaultdict
from types import SimpleNamespace

import tomli_w
from flwr.app import Context, RecordDict

from fedsight.client_app import app as client_app
from fedsight.deployment.credentials import new_key, public_line
from fedsight.deployment.kits import FederationFile, read_members
from fedsight.deployment.submissions import for_the_sites
from fedsight.runs.reading import read_result
from fedsight.runs.resuming import parse_resumed, submitted_to
from fedsight.runtime.flower_internals.messages import act_as_node
from fedsight.server_app.main import run_at_partners


class Partners:
    """Stands in for the SuperLink.

    `faults` maps a site and the number of one of its train messages, or a message type, to a
    function of the real reply. What that returns is sent, and None never arrives.
    """

    def __init__(self, folder, data, **limits):
        act_as_node(1)
        self.limits = limits
        self.folder, self.kit, self.data = folder, folder / "server", data
        self.names = sorted(path.name for path in data.iterdir())
        self.kit.mkdir(parents=True)
        keys = {name: public_line(new_key().public_key()) for name in self.names}
        federation = FederationFile(host="localhost", port=1, sites=keys)
        (self.kit / FederationFile.FILE_NAME).write_bytes(federation.to_bytes())
        for name in self.names:
            self.write_file(name)
        self._numbers = itertools.count(2)
        self.nodes = {name: next(self._numbers) for name in self.names}
        self.starts = dict.fromkeys(self.names, "first")
        self.states = defaultdict(RecordDict)  # By node, so a site that connects again has none.
        self.faults = {}
        self.replies = {}

    def write_file(self, site, **keys):
        values = {"name": site, "data": str(self.data / site), "device": "cpu"} | self.limits | keys
        (self.folder / site).mkdir(exist_ok=True)
        text = tomli_w.dumps({key.replace("_", "-"): value for key, value in values.items()})
        (self.folder / site / "site.toml").write_text(text)

    def copies_at(self, site):
        return [path.parent for path in self.folder.glob(f"{site}/models/*/result.json")]

    def connect(self, site):
        self.nodes[site] = next(self._numbers)

    def revoke(self, site):
        federation = FederationFile.read(self.kit)
        del federation.sites[site]
        (self.kit / FederationFile.FILE_NAME).write_bytes(federation.to_bytes())

    def submit(self, config):
        settings = parse_resumed({"site-wait": 0} | config, submitted_to(self.kit, config))
        self._config = for_the_sites(self.kit, settings.to_run_config())
        self.run_id = next(self._numbers)
        self.states.clear()
        self.trained = dict.fromkeys(self.names, 0)
        run_at_partners(self, settings)
        return read_result(settings.out)

    def get_nodes(self):
        keys = read_members(self.kit)
        return [
            SimpleNamespace(
                node_id=node, public_key=keys[site], last_activated_at=self.starts[site]
            )
            for site, node in self.nodes.items()
            if site in keys
        ]

    def push_messages(self, messages):
        site_at = {node: site for site, node in self.nodes.items()}
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(self._numbers))
            site, kind = site_at[message.metadata.dst_node_id], message.metadata.message_type
            node_config = {"site-file": str(self.folder / site / "site.toml")}
            node = self.nodes[site]
            context = Context(self.run_id, node, node_config, self.states[node], self._config)
            reply = client_app(copy.deepcopy(message), context)
            self.trained[site] += kind == "train"
            fault = self.faults.pop((site, self.trained[site] if kind == "train" else kind), None)
            self.replies[message.metadata.message_id] = fault(reply) if fault else reply
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        return [self.replies[id_] for id_ in ids if self.replies[id_]]
