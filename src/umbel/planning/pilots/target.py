"""`--target`: the value of a metric that an app is to reach."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from umbel.errors import InputError

SOURCES = ("server", "evaluate", "train")

_TARGET = re.compile(
    rf"\s*+((?P<source>{'|'.join(SOURCES)})[.:])?(?P<metric>[^<>=]++)(?P<sign>[<>]=?|=)\s*+"
    r"(?P<value>[+-]?(\d++\.?\d*+|\.\d++)(e[+-]?\d{1,3})?)\s*+(?P<percent>%?)\s*+",
    re.IGNORECASE,
)
_LOWER_IS_BETTER = re.compile(r"loss|err|gap|objective|mse|mae|perplexity", re.IGNORECASE)


class Target(NamedTuple):
    """A metric and its threshold."""

    source: str | None
    """One of SOURCES, or None for the first of them that reports the metric."""
    metric: str
    value: float
    is_floor: bool
    """Whether the metric must rise to `value`, and not fall to it."""

    def __str__(self) -> str:
        source = f"{self.source} " if self.source else ""
        return f"{source}{self.metric} {'>=' if self.is_floor else '<='} {self.value:g}"

    def located(self, metrics: Mapping[str, Mapping[str, object]]) -> "Target":
        """Return the target with its source filled in, if this round's metrics show one."""
        having = (source for source in SOURCES if self.metric in metrics.get(source, {}))
        return self if self.source else self._replace(source=next(having, None))

    def reading(self, metrics: Mapping[str, Mapping[str, object]]) -> float | None:
        """Return the metric's value in one round's metrics, or None if it is not a number there."""
        value = metrics.get(self.source or "", {}).get(self.metric)
        return float(value) if isinstance(value, int | float) else None

    def is_met(self, reading: float) -> bool:
        """Return whether the value reaches the target. NaN never does."""
        return reading >= self.value if self.is_floor else reading <= self.value


def read_target(text: object) -> Target:
    """Parse text such as `accuracy>=0.9`. With a bare `=`, the name gives the direction."""
    match = _TARGET.fullmatch(str(text))
    if not (match and math.isfinite(float(match["value"]))):
        raise InputError(
            f'--target is "{text}"; give a metric and a value, in quotes, such as "accuracy>=0.9"'
        )
    metric, sign = match["metric"].rstrip(), match["sign"]
    return Target(
        source=match["source"] and match["source"].lower(),
        metric=metric,
        value=float(match["value"]) / (100 if match["percent"] else 1),
        is_floor=not _LOWER_IS_BETTER.search(metric) if sign == "=" else sign.startswith(">"),
    )
