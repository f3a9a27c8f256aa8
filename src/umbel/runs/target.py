"""`--target`: the value of a metric that a run is to reach, and the round in which it does."""

import difflib
import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from umbel.errors import InputError
from umbel.runs.events import BufferedRound, Round
from umbel.spelling import fold_case, suggest

SOURCES = ("server", "evaluate", "train")

_ALL_SOURCES = (*SOURCES, "query")  # a custom loop's replies may be answers to queries
_TARGET = re.compile(
    rf"\s*+((?P<source>{'|'.join(_ALL_SOURCES)})[.:])?(?P<metric>[^<>=]++)(?P<sign>[<>]=?|=)\s*+"
    r"(?P<value>[+-]?(\d++\.?\d*+|\.\d++)(e[+-]?\d{1,3})?)\s*+(?P<percent>%?)\s*+",
    re.IGNORECASE,
)
_LOWER_IS_BETTER = re.compile(r"loss|err|gap|objective|mse|mae|perplexity", re.IGNORECASE)
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_MISSPELLING_SIMILARITY = 0.85  # "acuracy" is this close to "accuracy", and "val_accuracy" is not


@dataclass(frozen=True, slots=True)
class Target:
    """A metric and its threshold."""

    source: str | None
    """One of SOURCES, or None for the first of them that has reported the metric."""
    metric: str
    sign: str
    """One of >=, >, <= and <."""
    value: float

    def __str__(self) -> str:
        source = f"{self.source} " if self.source else ""
        return f"{source}{self.metric} {self.sign} {self.value:g}"

    @property
    def name(self) -> str:
        """The metric as it is typed, with its source if it has one."""
        return f"{self.source}.{self.metric}" if self.source else self.metric

    @property
    def text(self) -> str:
        """The text that `read_target` reads as this target."""
        return f"{self.name}{self.sign}{self.value!r}".removesuffix(".0")

    @property
    def is_floor(self) -> bool:
        """Whether the metric must rise to `value`, and not fall to it."""
        return self.sign.startswith(">")

    def is_met(self, reading: float) -> bool:
        """Return whether the value reaches the target. NaN and infinity never do."""
        return abs(reading) < math.inf and bool(_COMPARISONS[self.sign](reading, self.value))


def read_target(text: object) -> Target:
    """Parse text such as `accuracy>=0.9`. With a bare `=`, the name gives the direction."""
    match = _TARGET.fullmatch(str(text))
    if not (match and match["metric"].strip() and math.isfinite(float(match["value"]))):
        raise InputError(
            f'--target is "{text}"; give a metric and a value, in quotes, such as "accuracy>=0.9"'
        )
    metric, sign = match["metric"].strip(), match["sign"]
    if sign == "=":
        sign = "<=" if _LOWER_IS_BETTER.search(metric) else ">="
    # In floats, 57.7 / 100 is more than 0.577.
    value = float(Decimal(match["value"]) / (100 if match["percent"] else 1))
    return Target(match["source"] and match["source"].lower(), metric, sign, value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Reached:
    """The first round that met a run's target, and what the run had taken by the end of it."""

    round: int
    simulated_seconds: float | None
    """The time on the simulated fleet, or None without one."""
    download_bytes: int
    """The bytes that the aggregator had sent."""
    upload_bytes: int
    """The bytes that the aggregator had received."""
    metric: str
    """The metric with its source, such as "server.accuracy"."""
    value: float
    """The metric's value in that round."""


class TargetProgress:
    """Follows a run's rounds, in order, up to the first that meets a target.

    A metric that is given without its source is read from the first source that has reported it in
    any round so far, round 0 included. So a round whose evaluation is missing is not judged by
    its training. Nor is a buffered round, while the clients' first evaluation is still to come.
    """

    def __init__(self, target: Target, rounds: Iterable[Round] = ()) -> None:
        self.target = target
        """The target, with its source filled in once a round has reported the metric."""
        self.reached: Reached | None = None
        self.readings: list[float] = []
        """The values that the metric has had."""
        self._sources = (target.source,) if target.source else _ALL_SOURCES
        self._numbers: set[tuple[str, str]] = set()
        """The source and the name of each number that a round has reported."""
        self._has_evaluated = self._awaits_evaluation = False
        self._seconds: list[float] = []
        self._download_bytes = self._upload_bytes = 0
        for finished in rounds:
            self.add(finished)

    def add(self, finished: Round) -> None:
        """Take in the next round."""
        if self.reached:
            return
        self._download_bytes += finished.download_bytes
        self._upload_bytes += finished.upload_bytes
        if finished.simulated_seconds is not None:
            self._seconds.append(finished.simulated_seconds)
        numbers = {
            (source, name): math.nan if value is None else value  # a run folder has null for NaN
            for source, metrics in finished.metrics.items()
            for name, value in metrics.items()
            if isinstance(value, int | float | None)
        }
        self._numbers.update(numbers, (("server", name) for name in finished.initial_metrics))
        if isinstance(finished, BufferedRound):
            self._has_evaluated |= finished.evaluated_round is not None
            self._awaits_evaluation = finished.is_evaluating and not self._has_evaluated
        metric, sources = (
            self.target.metric,
            self._sources[: 1 if self._awaits_evaluation else None],
        )
        if source := next((s for s in sources if (s, metric) in self._numbers), None):
            self.target = replace(self.target, source=source)
            if (source, metric) in numbers:
                self._read(finished.round, numbers[source, metric])

    @property
    def has_other_metrics_only(self) -> bool:
        """Whether the rounds have reported numbers, and the target's was never among them."""
        if self._awaits_evaluation:
            return False
        return bool(self._numbers) and (self.target.source, self.target.metric) not in self._numbers

    @property
    def is_misspelt(self) -> bool:
        """Whether the metric has no source and no reading, and another has almost its name."""
        if self.readings or self.target.source or self._awaits_evaluation:
            return False
        names = {fold_case(name) for _, name in self._numbers}
        word = fold_case(self.target.metric)
        return bool(difflib.get_close_matches(word, names, 1, _MISSPELLING_SIMILARITY))

    def missing_metric(self) -> str:
        """Say that the metric has not been reported, and what has."""
        name = self.target.name
        known = sorted({f"{s}.{n}" if self.target.source else n for s, n in self._numbers})
        hint = suggest(name, known, "it reports")
        return f'the app reports no number "{name}" for --target; {hint}'

    def misspelling(self) -> str:
        """The error for a metric that `is_misspelt`."""
        return (
            f"{self.missing_metric()}\nIf that metric comes only in later rounds, give its source "
            f'too, as in "server.{self.target.text}"'
        )

    def _read(self, number: int, value: float) -> None:
        self.readings.append(value)
        if self.target.is_met(value):
            self.reached = Reached(
                round=number,
                simulated_seconds=math.fsum(self._seconds) if self._seconds else None,
                download_bytes=self._download_bytes,
                upload_bytes=self._upload_bytes,
                metric=self.target.name,
                value=float(value),
            )


def reached_in(target: str | None, rounds: Iterable[Round], folder: Path) -> Reached | None:
    """The round in which the finished run in `folder` met its target, if it had one and did.

    Raises:
        InputError: No round reported the metric, so None would be no true answer.
    """
    if target is None:
        return None
    progress = TargetProgress(read_target(target), rounds)
    if not progress.readings:
        error = InputError(progress.missing_metric())
        error.add_note(f"The run went to its end all the same, and is in {folder}")
        raise error
    return progress.reached
