"""Tells the app's own modules from libraries."""

import importlib.util
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType

_LIBRARIES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[2]}/")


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
    is_source = file.startswith("/") and not file.endswith(".so")
    return is_source and "-packages/" not in file and not file.startswith(_LIBRARIES)


def take_modules(directory: Path) -> dict[str, ModuleType]:
    """Remove `__main__` and the user's modules in a folder from `sys.modules`, and return them."""

    def is_inside(name: str) -> bool:
        fields = getattr(sys.modules[name], "__dict__", {})
        file = fields.get("__file__") or next(iter(fields.get("__path__", ())), "")
        return name == "__main__" or Path(file).is_relative_to(directory)

    names = [name for name in list(sys.modules) if is_own_module(name) and is_inside(name)]
    return {name: sys.modules.pop(name) for name in names}
