"""A grid that calls a ClientApp in this process, for tests that need no Ray."""

import copy
import random

from flwr.app import Context, RecordDict

from fedsight.runtime.flower_internals.messages import SynchronousGrid, act_as_node


class LocalGrid(SynchronousGrid):
    """Node ids and the order of replies are drawn from `shuffle`, as they differ between runs."""

    def __init__(self, client_app, num_nodes, run_config=None, shuffle=0):
        act_as_node(1)
        self.random = random.Random(shuffle)
        self.client_app = client_app
        self.exchanges = []
        self.replies = []
        self.contexts = {
            node_id: Context(1, node_id, {"partition-id": index}, RecordDict(), run_config or {})
            for index, node_id in enumerate(self.random.sample(range(2, 10**6), num_nodes))
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, *, timeout=None):
        messages = [copy.deepcopy(message) for message in messages]
        if messages:
            self.exchanges.append(messages[0].metadata.message_type)
        self.random.shuffle(messages)
        replies = [
            self.client_app(message, self.contexts[message.metadata.dst_node_id])
            for message in messages
        ]
        self.replies += copy.deepcopy(replies)  # The server takes large records out of them.
        return replies
