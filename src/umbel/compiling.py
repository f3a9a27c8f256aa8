"""How inner loops are compiled: at their first call, and kept on disk if there is a place."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from umbel.extras import require

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function, **options: Any) -> _Function:
    """Threads can run the result side by side."""
    require("cocoa", "numba")
    from numba import njit

    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(_Function, njit(cache=True, **options)(function))
    except RuntimeError:  # there is no folder that can be written
        return cast(_Function, njit(**options)(function))


def vectorised(function: _Function) -> _Function:
    """Its sums may be reordered, too. NaN and infinity keep their meaning."""
    return compiled(function, fastmath={"reassoc", "contract"})
