"""Lets Flower clip an update of zeros, such as that of a client with no examples."""

import sys
from typing import Any

from flwr.supercore import differential_privacy

_stock_norm = differential_privacy.get_norm


def allow_zero_updates() -> None:
    """Flower scales by min(1, limit / norm), which raises for a norm of zero, and should give 1."""
    vars(differential_privacy)["get_norm"] = _positive_norm


def _positive_norm(input_arrays: Any) -> float:
    return _stock_norm(input_arrays) or sys.float_info.min
