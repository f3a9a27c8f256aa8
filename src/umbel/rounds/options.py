"""How the user wants rounds to be run, wherever they run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from umbel.errors import InputError
from umbel.files import suggest
from umbel.flower.app.project import is_reference
from umbel.units import parse_seconds, parse_share

POLICIES = ("random", "latency", "utility")
AUTO = "auto"
OWN_LOOP = "the app trains in a loop of its own or on the legacy API"

_PAPERS_THRESHOLD_SECONDS = 0.2


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """The fields are the arguments of `umbel.simulate`, with times in seconds."""

    select: str = "random"
    score: str | None = None
    max_latency: float | None = None
    deadline: float | str | None = None
    over_select: float = 0.0
    move_above: float = _PAPERS_THRESHOLD_SECONDS
    screening: bool = True

    @property
    def steering_flags(self) -> list[str]:
        """The flags in use that take the choice of clients away from Flower."""
        flags = {
            f"--select {self.select}": self.select != "random",
            "--max-latency": self.max_latency,
            "--over-select": self.over_select,
        }
        return [flag for flag, value in flags.items() if value]

    @property
    def loop_flags(self) -> list[str]:
        """The flags in use that need Umbel's round loop."""
        return self.steering_flags + ["--deadline"] * bool(self.deadline)


def refuse_without_loop(flags: Sequence[str]) -> None:
    """Raise if an app that trains by itself was given any of these flags."""
    if flags:
        raise InputError(
            f"{OWN_LOOP}, but {' and '.join(flags)} needs its rounds to be run by "
            "Strategy.start; leave that out, or use a strategy from flwr.serverapp.strategy"
        )


def read_rules(
    *,
    select: str,
    score: str | None,
    max_latency: float | str | None,
    deadline: float | str | None,
    over_select: float | str | None,
    move_above: float | str | None,
    screening: bool,
) -> Rules:
    """Check the rules, as the user gave them."""
    if select not in POLICIES:
        raise InputError(f'--select is "{select}"; {suggest(str(select), POLICIES, "give one of")}')
    if score is not None and not is_reference(score):
        raise InputError(
            f"--score is {score!r}; give a module of the app and a function in it, "
            'such as "my_app.scores:battery"'
        )
    if score is not None and select != "utility":
        raise InputError("--score is a part of the utility policy; add --select utility")
    threshold = None if max_latency is None else parse_seconds(max_latency, "--max-latency")
    move_seconds = threshold or _PAPERS_THRESHOLD_SECONDS
    if move_above is not None:
        is_never = move_above == "never"
        move_seconds = math.inf if is_never else parse_seconds(move_above, "--move-above")
    return Rules(
        select=select,
        score=score,
        max_latency=threshold,
        deadline=deadline if deadline in (None, AUTO) else parse_seconds(deadline, "--deadline"),
        over_select=0.0 if over_select is None else parse_share(over_select, "--over-select"),
        move_above=move_seconds,
        screening=screening,
    )
