"""The options of `umbel.run_node` and of `umbel node`.

To add one, declare it here, and read it from the node's `options`. If the nodes must agree on it,
also add it to `state/manifest.py`.
"""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Self

from umbel.cluster.membership.addresses import Address, read_address, read_name
from umbel.files import File
from umbel.flower.app.project import Overrides, Project, RunConfig, read_config, read_project
from umbel.options import Option
from umbel.rounds.options import RoundOptions, parse_policy
from umbel.runs.observer import Observer
from umbel.runtime.options import RUN_CONFIG, THREADS, VERBOSE
from umbel.units import parse_seconds, whole_number

PREDICTABLE_NOISE = (
    "with --seed, any noise that the app adds by itself can be predicted and subtracted, and so "
    "protects nobody; leave out --seed if the data is private"
)

_parse_wait = partial(parse_seconds, allow_zero=True)


@dataclass(frozen=True)
class NodeOptions(RoundOptions):
    """All that the caller has asked of a node, checked. Times are read back in seconds."""

    folder: File
    app: File
    _: KW_ONLY
    run_config: Option[Overrides | None, Overrides | None] = RUN_CONFIG
    node_config: Option[Overrides | None, RunConfig | None] = Option(
        None,
        "What this node's ClientApp finds in context.node_config, such as its data's path.",
        "PAIRS",
        read_config,
        flag_type=list[str],
    )
    run: Option[str, str] = Option(
        "default", "The name of the run. A new name trains anew.", "NAME", read_name
    )
    retry: Option[bool, bool] = Option(
        False, "Go on from the last round although the run has failed, or its code has changed."
    )
    stay: Option[bool, bool] = Option(
        False, "Remain after the run, for late nodes and for `umbel cluster start` and `extend`."
    )
    seed: Option[int | None, int | None] = Option(
        None,
        "Repeat the simulator's weights. The app's own noise is then no secret. Without a seed, "
        "all randomness comes from the system.",
        "S",
        partial(whole_number, minimum=0),
        flag_type=int,
    )
    threads: Option[int, int] = THREADS
    aggregator_trains: Option[bool, bool] = Option(
        True, "Do not call the aggregator's own client.", flag="--no-aggregator-training"
    )
    wait_for_all: Option[float | str, float] = Option(
        "30s", "How long the first round waits for all nodes.", "TIME", _parse_wait
    )
    linger: Option[float | str, float] = Option(
        "20s", "How long a voter stays after the end, for absent nodes.", "TIME", _parse_wait
    )
    metrics: Option[str | None, Address | None] = Option(
        None, "Serve metrics for Prometheus at this address.", "HOST:PORT", read_address
    )
    verbose: Option[bool, bool] = VERBOSE
    # Declared again with no default, since on a node `score` alone selects by utility.
    select: Option[str | None, str] = Option(
        None,
        "Which clients train: random, latency or utility.",
        "POLICY",
        parse_policy,
        default_text="random",
    )
    observer: Observer | None = None
    project: Project = field(init=False)
    """The app, with `run_config` applied."""

    def __post_init__(self) -> None:
        vars(self)["select"] = self.select or ("utility" if self.score else "random")
        super().__post_init__()
        vars(self)["project"] = read_project(self.app, self.run_config)

    def for_run(self, run: str, overrides: RunConfig | None, *, retry: bool = False) -> Self:
        """These options for another run. Given `overrides`, the app's folder is read anew."""
        project = self.project
        if overrides is not None:
            project = read_project(project.directory, overrides)
        options = object.__new__(type(self))
        vars(options).update(vars(self), run=run, project=project, retry=retry)
        return options

    def __getstate__(self) -> dict[str, object]:
        """What the app's processes get: `project`, and none of the caller's own objects."""
        return vars(self) | dict.fromkeys(["folder", "app", "run_config", "observer"])
