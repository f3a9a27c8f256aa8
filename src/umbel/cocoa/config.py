"""The settings of a CoCoA run, and their validation."""

import math
from dataclasses import dataclass
from typing import Any

from umbel.errors import InputError
from umbel.units import parse_choice, parse_number, whole_number

LOSS_NAMES = ("ridge", "logistic", "hinge")
MAX_ROUNDS = 100_000
_DEFAULT_PASSES = {"sdca": 1, "gradient": 100}


@dataclass(frozen=True, slots=True, kw_only=True)
class CocoaConfig:
    """How CoCoA minimises mean loss + regularization / 2 |w|^2."""

    loss: str
    regularization: float
    gamma: float | None = 1.0
    """The weight of each device's update: 1 adds them, and None averages them."""
    solver: str = "sdca"
    passes: int = 1
    """How many passes a device makes over its examples in a round."""
    momentum: bool | None = None
    """Whether the server uses momentum. With None, it does on badly conditioned problems."""


def read_cocoa_config(
    prefix: str,
    *,
    loss: object,
    regularization: object,
    gamma: object,
    solver: object,
    passes: object,
    momentum: Any,
) -> CocoaConfig:
    """Validate the settings. An error names a setting with `prefix`, which is "--" for flags."""
    solver = parse_choice(solver, f"{prefix}solver", list(_DEFAULT_PASSES))
    if momentum not in (None, True, False):
        raise InputError(f"{prefix}momentum is {momentum!r}; give True, False or None")
    return CocoaConfig(
        loss=parse_choice(loss, f"{prefix}loss", LOSS_NAMES),
        regularization=parse_number(regularization, f"{prefix}regularization"),
        gamma=parse_gamma(gamma, f"{prefix}gamma"),
        solver=solver,
        passes=_DEFAULT_PASSES[solver]
        if passes is None
        else whole_number(passes, f"{prefix}passes", maximum=10**6),
        momentum=momentum,
    )


def parse_gamma(value: object, name: str) -> float | None:
    """Parse the weight of a device's update. Return None for averaging, which is 1/K."""
    if (word := str(value).strip().lower()) in ("average", "1/k", "add"):
        return 1.0 if word == "add" else None
    try:
        return parse_number(value, name, below=math.nextafter(1, 2))
    except InputError:
        raise InputError(
            f'{name} is "{value}"; give "average", "add", or a number above 0 and up to 1'
        ) from None
