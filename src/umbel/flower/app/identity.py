"""The ids by which Flower knows the run, its server and its clients."""

from flwr.app import Context, RecordDict
from flwr.common.constant import NUM_PARTITIONS_KEY, PARTITION_ID_KEY, SUPERLINK_NODE_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from umbel.flower.app.project import Project

RUN_ID = 1

# Flower draws node ids at random. Fixed ones keep sampling and set order repeatable, and show the
# partition id in their last digits without being usable as one.
_FIRST_NODE_ID = 1_000_000_000


def node_of(client: int) -> int:
    """The node id of a partition."""
    return _FIRST_NODE_ID + client


def client_of(node_id: int) -> int:
    """The partition of a node id."""
    return node_id - _FIRST_NODE_ID


def act_as(node_id: int) -> None:
    """Let this process create messages, as the given node."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = RUN_ID, 1, node_id


def acting_as() -> int:
    """The node that `act_as` was last given."""
    return int(TaskIdentity.node_id or 0)


def describe_run(project: Project) -> Run:
    """What `Grid.run` tells an app."""
    run = Run.create_empty(RUN_ID)
    run.fab_id, run.fab_version = f"{project.publisher}/{project.name}", project.version
    run.override_config = dict(project.overrides)
    return run


def server_context(project: Project) -> Context:
    """The context of the ServerApp."""
    return Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), dict(project.run_config))


def client_context(project: Project, client: int, clients: int) -> Context:
    """The context of a client's first call."""
    partition = {PARTITION_ID_KEY: client, NUM_PARTITIONS_KEY: clients}
    return Context(RUN_ID, node_of(client), {**partition}, RecordDict(), dict(project.run_config))
