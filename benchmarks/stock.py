"""Run an app on Flower's own simulation engine, without a SuperLink.

    python -m benchmarks.stock APP CLIENTS RUN_CONFIG_AS_JSON CLIENT_RESOURCES_AS_JSON

It calls Flower's private `_run_simulation`, as `flwr run` finally does. The public `run_simulation`
calls that too, but has no way to pass a run config.
"""

import json
import sys
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.common.config import get_fused_config_from_dir, get_project_config
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.simulation.run_simulation import _run_simulation
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supercore.telemetry import EventType


def main(app: str, clients: str, run_config: str, resources: str) -> None:
    """Run the app to its end."""
    run = Run.create_empty(run_id=1)
    run.override_config = json.loads(run_config)
    run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID
    components = get_project_config(app)["tool"]["flwr"]["app"]["components"]
    config = get_fused_config_from_dir(Path(app), run.override_config)
    _run_simulation(
        num_supernodes=int(clients),
        exit_event=EventType.PYTHON_API_RUN_SIMULATION_LEAVE,
        backend_config={"client_resources": json.loads(resources)},
        client_app_attr=components["clientapp"],
        server_app_attr=components["serverapp"],
        server_app_context=Context(run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), config),
        app_dir=app,
        run=run,
        is_app=True,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
