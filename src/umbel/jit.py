"""Compiles inner loops with numba at their first call, and caches them on disk if it can."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from umbel.extras import require

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function, **options: Any) -> _Function:
    """Compile a function. It releases the GIL, so threads can run it in parallel."""
    require("cocoa", "numba")
    from numba import njit

    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(_Function, njit(cache=True, **options)(function))
    except RuntimeError:  # numba found no writable folder for its cache
        return cast(_Function, njit(**options)(function))


def vectorised(function: _Function) -> _Function:
    """Compile a function whose sums may be reordered for SIMD. NaN and infinity still work."""
    return compiled(function, fastmath={"reassoc", "contract"})
