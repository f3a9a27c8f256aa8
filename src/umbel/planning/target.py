"""The value of a metric that an app is to reach."""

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
_FALLS = re.compile(r"loss|err|gap|objective|mse|mae|perplexity", re.IGNORECASE)


class Target(NamedTuple):
    """A `source` of None stands for the first of SOURCES that has the metric."""

    source: str | None
    metric: str
    value: float
    is_floor: bool

    def __str__(self) -> str:
        source = f"{self.source} " if self.source else ""
        return f"{source}{self.metric} {'>=' if self.is_floor else '<='} {self.value:g}"

    def located(self, metrics: Mapping[str, Mapping[str, object]]) -> "Target":
        """With its source settled, if a round's metrics allow that."""
        having = (source for source in SOURCES if self.metric in metrics.get(source, {}))
        return self if self.source else self._replace(source=next(having, None))

    def reading(self, metrics: Mapping[str, Mapping[str, object]]) -> float | None:
        """The metric in one round."""
        value = metrics.get(self.source or "", {}).get(self.metric)
        return float(value) if isinstance(value, int | float) else None

    def is_met(self, reading: float) -> bool:
        """Never by NaN."""
        return reading >= self.value if self.is_floor else reading <= self.value


def read_target(text: object) -> Target:
    """Read `accuracy>=0.9`. With a bare `=`, a loss or an error falls, and the rest rise."""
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
        is_floor=not _FALLS.search(metric) if sign == "=" else sign.startswith(">"),
    )
