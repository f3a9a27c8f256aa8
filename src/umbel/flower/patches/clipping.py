"""Lets Flower clip an update of zeros, such as that of a client with no examples."""

import sys
from typing import Any

from umbel.flower.patches.versions import differential_privacy

_stock_norm = differential_privacy.get_norm


def patch_clipping() -> None:
    """Keep the norm that Flower computes above zero.

    Flower scales an update by min(1, limit / norm). For a norm of zero that raises, where it should
    give 1.
    """
    vars(differential_privacy)["get_norm"] = _positive_norm


def _positive_norm(input_arrays: Any) -> float:
    return _stock_norm(input_arrays) or sys.float_info.min
