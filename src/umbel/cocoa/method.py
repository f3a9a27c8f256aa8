"""The choices that make up one way of running CoCoA."""

import math
from dataclasses import dataclass
from typing import Any

from umbel.errors import InputError
from umbel.units import parse_choice, parse_number, whole_number

LOSS_NAMES = ("ridge", "logistic", "hinge")
MAX_ROUNDS = 100_000
_PASSES = {"sdca": 1, "gradient": 100}


@dataclass(frozen=True, slots=True, kw_only=True)
class Method:
    """Minimises mean loss + regularization / 2 |w|^2."""

    loss: str
    regularization: float
    gamma: float | None = 1.0
    """The weight of each device's update: 1 adds them, and None averages them."""
    solver: str = "sdca"
    passes: int = 1
    """How often a device goes through its examples in a round."""
    momentum: bool | None = None
    """None leaves it to how well the problem is conditioned."""


def read_method(
    prefix: str,
    *,
    loss: object,
    regularization: object,
    gamma: object,
    solver: object,
    passes: object,
    momentum: Any,
) -> Method:
    """Check each choice. In an error, its name has `prefix` before it."""
    solver = parse_choice(solver, f"{prefix}solver", list(_PASSES))
    if momentum not in (None, True, False):
        raise InputError(f"{prefix}momentum is {momentum!r}; give True, False or None")
    return Method(
        loss=parse_choice(loss, f"{prefix}loss", LOSS_NAMES),
        regularization=parse_number(regularization, f"{prefix}regularization"),
        gamma=parse_gamma(gamma, f"{prefix}gamma"),
        solver=solver,
        passes=_PASSES[solver]
        if passes is None
        else whole_number(passes, f"{prefix}passes", most=10**6),
        momentum=momentum,
    )


def parse_gamma(value: object, name: str) -> float | None:
    """Read the weight of an update. None stands for 1/K."""
    if (word := str(value).strip().lower()) in ("average", "1/k", "add"):
        return 1.0 if word == "add" else None
    try:
        return parse_number(value, name, below=math.nextafter(1, 2))
    except InputError:
        raise InputError(
            f'{name} is "{value}"; give "average", "add", or a number above 0 and up to 1'
        ) from None
