"""The options that say how rounds are run. The simulator and the cluster both have them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from umbel.errors import InputError
from umbel.flower.app.project import is_reference
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.options import Option, declared_options
from umbel.runs.target import read_target
from umbel.spelling import suggest
from umbel.units import parse_seconds, parse_share, whole_number

POLICIES = ("random", "latency", "utility")
AUTO = "auto"
NEVER = "never"
OWN_LOOP = "the app trains in a loop of its own"

DEFAULT_MOVE_ABOVE_SECONDS = 0.2
"""The threshold of Dautov and Husom."""


def parse_policy(name: str | None, flag: str) -> str:
    """Check the name of a selection policy."""
    if name is not None and name not in POLICIES:
        raise InputError(f'{flag} is "{name}"; {suggest(str(name), POLICIES, "give one of")}')
    return name or "random"


def _parse_reference(reference: str, flag: str) -> str:
    if not is_reference(reference):
        raise InputError(
            f"{flag} is {reference!r}; give a module of the app and a function in it, "
            'such as "my_app.scores:battery"'
        )
    return reference


@dataclass(frozen=True, kw_only=True)
class RoundOptions:
    """Which clients train, how long they are waited for, and which replies are used.

    Times are read back in seconds, and shares as fractions.
    """

    target: Option[str | None, str | None] = Option(
        None,
        "Stop at the first round whose metric meets this, such as 'accuracy>=0.85'.",
        "'METRIC>=VALUE'",
        lambda text, _: read_target(text).text,
    )
    screening: Option[bool, bool] = Option(
        True, "Let every reply through, and let the model diverge."
    )
    clients_per_round: Option[int | None, int | None] = Option(
        None,
        "How many clients train in each round.",
        "K",
        whole_number,
        flag_type=int,
        default_text="as the app's strategy says",
    )
    select: Option[str | None, str] = Option(
        "random", "Which clients train: random, latency or utility.", "POLICY", parse_policy
    )
    score: Option[str | None, str | None] = Option(
        None,
        "A function of the app that gives your own factor in a client's utility.",
        "MODULE:NAME",
        _parse_reference,
    )
    max_latency: Option[float | str | None, float | None] = Option(
        None, "Leave out nodes whose round trip to the aggregator is longer.", "TIME", parse_seconds
    )
    deadline: Option[float | str | None, float | str | None] = Option(
        None,
        "Drop replies that take longer than this time, or than auto finds usual.",
        "TIME|auto",
        lambda time, flag: AUTO if time == AUTO else parse_seconds(time, flag),
    )
    over_select: Option[float | str | None, float | None] = Option(
        None,
        "Ask this share of further clients, such as 30%, and drop the slowest.",
        "SHARE",
        parse_share,
    )
    buffer: Option[int | None, int | None] = Option(
        None,
        "End each round after this many updates, while the other clients go on training.",
        "K",
        whole_number,
        flag_type=int,
    )
    max_staleness: Option[int | None, int | None] = Option(
        None,
        "With --buffer, give up a client's training once this many rounds have passed it by.",
        "ROUNDS",
        lambda rounds, flag: whole_number(rounds, flag, 0),
        flag_type=int,
        default_text="no limit",
    )
    move_above: Option[float | str | None, float | str | None] = Option(
        None,
        "Move the aggregator's role when its mean latency is above this time, or never.",
        "TIME|never",
        lambda time, flag: NEVER if time == NEVER else parse_seconds(time, flag),
        default_text="--max-latency, or 200ms",
    )
    compress: Option[str | None, str | None] = Option(
        None,
        "Send the model in 8 bits for training, and each update as a difference in 8 or 4 bits, "
        "or as its largest values, such as top5%.",
        "8bit|4bit|topN%",
        lambda text, flag: str(CompressionScheme.parse(text, flag)),
    )

    def __post_init__(self) -> None:
        if self.score is not None and self.select != "utility":
            raise InputError("--score is a part of the utility policy; add --select utility")
        if self.max_staleness is not None and not self.buffer:
            raise InputError(
                "--max-staleness has no use without --buffer; add that, or leave it out"
            )
        if self.buffer and self.buffer > (self.clients_per_round or math.inf):
            raise InputError(
                f"--buffer is {self.buffer:,}, but only {self.clients_per_round:,} clients train "
                "at once; lower --buffer, or raise --clients-per-round"
            )
        if self.buffer and self.excludes_buffer:
            raise InputError(
                "with --buffer, no round waits for a slow client, so "
                f"{'--over-select' if self.over_select else f'--deadline {AUTO}'} has no use; "
                "to give up slow calls, give --max-staleness, or --deadline a time"
            )

    @property
    def excludes_buffer(self) -> bool:
        """Whether a flag is in use that cannot be combined with `--buffer`."""
        return bool(self.over_select or self.deadline == AUTO)

    @property
    def compression(self) -> CompressionScheme | None:
        """The scheme that `compress` names."""
        return CompressionScheme.parse(self.compress) if self.compress else None

    @property
    def move_above_seconds(self) -> float:
        """The mean latency above which the aggregator's role moves."""
        if isinstance(self.move_above, str):
            return math.inf
        return self.move_above or self.max_latency or DEFAULT_MOVE_ABOVE_SECONDS

    @property
    def selection_flags(self) -> list[str]:
        """The flags in use that take the choice of clients away from Flower."""
        flags = {
            f"--select {self.select}": self.select != "random",
            "--max-latency": self.max_latency,
            "--over-select": self.over_select,
        }
        return [flag for flag, value in flags.items() if value]

    @property
    def loop_flags(self) -> list[str]:
        """The flags in use that work only in Umbel's round loop."""
        flags = {"--deadline": self.deadline, "--buffer": self.buffer}
        return [*self.selection_flags, *(flag for flag, value in flags.items() if value)]

    @property
    def strategy_flags(self) -> list[str]:
        """The flags in use that need a strategy, and so cannot apply to a custom loop."""
        return [*self.loop_flags, *(["--clients-per-round"] if self.clients_per_round else [])]

    def round_settings(self) -> dict[str, Any]:
        """The values in effect, as a run records them. A target changes no round, so has none."""
        given = {o.name: getattr(self, o.name) for o in declared_options(RoundOptions)}
        del given["target"]
        if not self.clients_per_round:  # as in the runs that are older than this option
            del given["clients_per_round"]
        if not self.compress:
            del given["compress"]
        for name in ("buffer", "max_staleness"):
            if given[name] is None:
                del given[name]
        return given | {
            "over_select": self.over_select or 0.0,
            "move_above": self.move_above_seconds,
        }


def refuse_without_loop(flags: Sequence[str]) -> None:
    """Raise if any of these flags was given for an app that does not use Umbel's round loop."""
    if flags:
        raise InputError(
            f"{OWN_LOOP}, but {' and '.join(flags)} needs its rounds to be run by "
            "Strategy.start or by the legacy server; leave that out, or use one of those"
        )


def refuse_target(options: RoundOptions) -> None:
    """Raise if there is a target, for an app whose loop Umbel cannot end."""
    if options.target:
        raise InputError(
            f"{OWN_LOOP}, which --target cannot end; leave that out, or write the loop as "
            '"for number in umbel.resumable(context, rounds)"'
        )


def refuse_cutoffs(options: RoundOptions) -> None:
    """Raise for the flags that need the round loop to wait for the training's replies itself."""
    flags = {"--over-select": options.over_select, f"--deadline {AUTO}": options.deadline == AUTO}
    if given := [flag for flag, value in flags.items() if value]:
        raise InputError(
            "the app trains with a workflow such as SecAgg+, which waits for its replies itself, "
            f"so {' and '.join(given)} cannot apply; give --deadline a time instead"
        )
