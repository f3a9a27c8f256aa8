"""Tells the app's own modules from libraries."""

import importlib.util
import sysconfig
from functools import cache
from pathlib import Path


@cache
def is_own_module(name: str | None) -> bool:
    """Whether a module is the user's own source, and not a library's or Umbel's."""
    if name == "__main__":  # a script or a notebook
        return True
    try:
        spec = importlib.util.find_spec(name) if name else None
    except (ImportError, ValueError):
        return False
    file = (spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if spec else ""
    libraries = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[2]}/")
    is_source = file.startswith("/") and not file.endswith(".so")
    return is_source and "-packages/" not in file and not file.startswith(libraries)
