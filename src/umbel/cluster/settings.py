"""A node's arguments, once they are checked."""

from dataclasses import dataclass

from umbel.flower.project import Project, RunConfig
from umbel.rounds.rules import Rules


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The fields are those of `umbel.run_node`."""

    project: Project
    node_config: RunConfig
    run: str
    seed: int | None
    threads: int
    rules: Rules
    is_select_given: bool
    """If not, `rules` says "random", and the policy is chosen once the strategy is known."""
    aggregator_trains: bool
    wait_for_all_seconds: float
    linger_seconds: float
    retry: bool
    verbose: bool
