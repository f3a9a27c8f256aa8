"""The options of `umbel.sweep` and of `umbel sweep`: those of a simulation, and what to vary."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.options import Option
from umbel.runs.observer import Observer
from umbel.simulation.options import SimulationOptions
from umbel.simulation.sweeps.observer import SweepObserver
from umbel.units import whole_number

MAX_RUNS = 10_000

Variations = Mapping[str, Iterable[object]] | str | Sequence[str]


class _Silent(Observer):
    def printed(self, text: str) -> None:
        """A sweep remarks on its settings once, and not for each of them."""


@dataclass(frozen=True, kw_only=True)
class SweepOptions(SimulationOptions):
    """All that the caller has asked for. The flags are checked together in `run_options`."""

    vary: Option[Variations | None, Variations | None] = Option(
        None,
        "A key of the run config and its values, such as 'lr=0.1,0.01'. May be repeated.",
        "'KEY=A,B'",
        flag_type=list[str],
    )
    vary_flag: Option[Variations | None, Variations | None] = Option(
        None,
        "A flag and its values, such as 'select=random,utility'. May be repeated.",
        "'FLAG=A,B'",
        flag_type=list[str],
    )
    seeds: Option[int, int] = Option(
        1,
        "How many seeds each setting is run with.",
        "N",
        partial(whole_number, maximum=MAX_RUNS),
        flag_type=int,
    )
    seed: Option[int, int] = Option(
        0, "The first seed.", "S", partial(whole_number, minimum=0), flag_type=int
    )
    parallel: Option[int | None, int | None] = Option(
        None,
        "How many runs go at once.",
        "N",
        whole_number,
        flag_type=int,
        default_text="as many as fit, but one on a GPU or on Ray",
    )
    out: Option[File | None, Path | None] = Option(
        None,
        "The sweep's folder: a new one, or that of a sweep to go on with or add to.",
        "DIR",
        user_path,
        default_text="a new one under umbel-runs/",
    )
    resume: Option[bool, bool] = Option(False, "Change nothing, since a sweep always goes on.")
    force: Option[bool, bool] = Option(
        False, "Go on although the app's code has changed. Finished runs stay as they are."
    )
    observer: SweepObserver | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        """A varied flag may be the one that another needs, so little can be checked yet."""
        if self.debug:
            raise InputError("--debug is for a single run; give it to umbel simulate")

    def run_options(self, flags: Mapping[str, object]) -> SimulationOptions:
        """The options of the runs that have these values for the varied flags."""
        given: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(SimulationOptions)}
        given.update(flags, out=None, resume=False, force=False, observer=_Silent())
        return SimulationOptions(**given)
