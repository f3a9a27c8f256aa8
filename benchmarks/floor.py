"""Measures the floor: the CPU time of an app's own code, called with no engine around it.

    python -m benchmarks.floor APP CLIENTS RUN_CONFIG_AS_JSON

Prints the CPU seconds of each round as JSON.
"""

import gc
import itertools
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.flower.app.identity import act_as, client_context, client_of, node_of, server_context
from umbel.flower.app.loading import load_client_app, load_server_app
from umbel.flower.app.project import Project, read_project


class DirectGrid:
    """A Grid that calls the ClientApp directly in the sender's thread, with no copy or queue."""

    def __init__(self, project: Project, clients: int) -> None:
        self.marks: list[float] = []
        self._app = load_client_app(project)
        self._contexts = [client_context(project, client, clients) for client in range(clients)]
        self._node_ids = [node_of(client) for client in range(clients)]

    def get_node_ids(self) -> list[int]:
        """Return the ids of all nodes."""
        return self._node_ids

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        """Call each client in turn."""
        if batch := list(messages):
            # Umbel's workers freeze too, and would otherwise beat the floor by that alone.
            gc.freeze()
            self.marks.append(time.process_time())
        return [self._app(m, self._contexts[client_of(m.metadata.dst_node_id)]) for m in batch]


def main(app: str, clients: str, run_config: str) -> None:
    """Run the app to its end."""
    project = read_project(Path(app), json.loads(run_config))
    context = server_context(project)
    act_as(context.node_id)
    grid = DirectGrid(project, int(clients))
    load_server_app(project)(cast(Grid, grid), context)
    marks = [*grid.marks, time.process_time()]
    print(json.dumps([end - start for start, end in itertools.pairwise(marks)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
