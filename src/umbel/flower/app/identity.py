"""The ids by which Flower knows the run, its server and its clients."""

from flwr.app import Context, RecordDict

from umbel.flower.app.project import Project
from umbel.flower.patches.internals import (
    NUM_PARTITIONS_KEY,
    PARTITION_ID_KEY,
    SUPERLINK_NODE_ID,
    Run,
    set_task_identity,
    task_node_id,
)

RUN_ID = 1

# Flower draws node ids at random. Fixed ones keep sampling and set order repeatable, and show the
# partition id in their last digits without being usable as one.
_FIRST_NODE_ID = 1_000_000_000


def node_of(client: int) -> int:
    """Return Flower's node id for a client. A client's number is its partition id."""
    return _FIRST_NODE_ID + client


def client_of(node_id: int) -> int:
    """Return the number of the client that has this node id."""
    return node_id - _FIRST_NODE_ID


def act_as(node_id: int) -> None:
    """Make this node the sender of the messages that this process creates from now on."""
    set_task_identity(RUN_ID, node_id)


def acting_as() -> int:
    """Return the node id that `act_as` was last given."""
    return task_node_id()


def describe_run(project: Project) -> Run:
    """Build the description of the run that an app gets from `Grid.run`."""
    run = Run.create_empty(RUN_ID)
    run.fab_id, run.fab_version = f"{project.publisher}/{project.name}", project.version
    run.override_config = dict(project.overrides)
    return run


def server_context(project: Project) -> Context:
    """Build the `Context` that the ServerApp starts with."""
    return Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), dict(project.run_config))


def client_context(project: Project, client: int, clients: int) -> Context:
    """Build the `Context` for a client's first call."""
    partition = {PARTITION_ID_KEY: client, NUM_PARTITIONS_KEY: clients}
    return Context(RUN_ID, node_of(client), {**partition}, RecordDict(), dict(project.run_config))
