"""The options of `umbel.run_local_cluster` and of `umbel cluster local`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from umbel.cluster.options import NodeOptions
from umbel.errors import InputError
from umbel.files import File
from umbel.flower.app.project import Overrides
from umbel.options import Option, declared_options
from umbel.runs.observer import Observer

_OF_NODE = {option.name: option for option in declared_options(NodeOptions)}


@dataclass(frozen=True)
class LocalClusterOptions:
    """The shape of the cluster, and the options that all its nodes are started with."""

    directory: File
    app: File
    _: KW_ONLY
    nodes: Option[int | None, int | None] = Option(
        None,
        "How many nodes there are, up to 50.",
        "N",
        flag_type=int,
        default_text="the fleet's, or 4",
    )
    latency: Option[float | str | None, float | str | None] = Option(
        None, "The round trip between any two nodes.", "TIME", default_text="0"
    )
    fleet: Option[File | None, File | None] = Option(
        None,
        "Take the nodes' names and links from a fleet file, a latency matrix or a preset.",
        "FILE",
        flag_type=Path,
    )
    unit: Option[str | None, str | None] = Option(
        None, "The unit of a latency matrix.", "ms|s", default_text="inferred"
    )
    voters: Option[int | None, int | None] = Option(
        None, "How many of the first nodes vote.", "N", flag_type=int, default_text="1, 3 or 5"
    )
    ledger: Option[str | None, str | None] = Option(
        None,
        "Where the voters agree on the rounds: etcd or sqlite.",
        "etcd|sqlite",
        default_text="etcd, if it is installed",
    )

    # Each node would check these too, but only after the cluster's folder is written.
    run_config: Option[Overrides | None, Overrides | None] = _OF_NODE["run_config"]
    seed: Option[int | None, int | None] = _OF_NODE["seed"]
    target: Option[str | None, str | None] = _OF_NODE["target"]
    select: Option[str | None, str | None] = _OF_NODE["select"]
    max_latency: Option[float | str | None, float | None] = _OF_NODE["max_latency"]
    deadline: Option[float | str | None, float | str | None] = _OF_NODE["deadline"]
    clients_per_round: Option[int | None, int | None] = _OF_NODE["clients_per_round"]
    over_select: Option[float | str | None, float | None] = _OF_NODE["over_select"]
    buffer: Option[int | None, int | None] = _OF_NODE["buffer"]
    max_staleness: Option[int | None, int | None] = _OF_NODE["max_staleness"]
    move_above: Option[float | str | None, float | str | None] = _OF_NODE["move_above"]
    compress: Option[str | None, str | None] = _OF_NODE["compress"]
    observer: Observer | None = None

    def __post_init__(self) -> None:
        if self.fleet is not None and self.latency is not None:
            raise InputError("--latency has no use with --fleet; leave out one of them")
        if self.fleet is None and self.unit is not None:
            raise InputError("--unit has no use without --fleet; leave it out")

    @property
    def node_flags(self) -> list[str]:
        """The flags for `umbel node`. The run config is not among them: it goes through a file."""
        return [
            f"{option.flag}={value}"
            for name, option in _OF_NODE.items()
            if name != "run_config" and (value := getattr(self, name, None)) is not None
        ]
