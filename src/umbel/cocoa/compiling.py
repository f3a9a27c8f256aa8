"""How the kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from umbel.extras import require

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Compile at the first call, keep the result on disk, and let threads run it side by side."""
    require("cocoa", "numba")
    from numba import njit

    # Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
    options: dict[str, Any] = {
        "nogil": True,
        "fastmath": {"reassoc", "contract"},
        "error_model": "numpy",
    }
    try:
        return cast(_Function, njit(cache=True, **options)(function))
    except RuntimeError:  # there is no folder that can be written
        return cast(_Function, njit(**options)(function))
