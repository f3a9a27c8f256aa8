"""A node's arguments, once they are checked."""

from dataclasses import dataclass

from umbel.flower.app.project import Project, RunConfig
from umbel.rounds.options import RoundOptions

PREDICTABLE_NOISE = (
    "with --seed, any noise that the app adds by itself can be predicted and subtracted, and so "
    "protects nobody; leave out --seed if the data is private"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeOptions:
    """The fields are those of `umbel.run_node`."""

    project: Project
    node_config: RunConfig
    run: str
    seed: int | None
    threads: int
    rules: RoundOptions
    aggregator_trains: bool
    wait_for_all_seconds: float
    linger_seconds: float
    retry: bool
    verbose: bool
