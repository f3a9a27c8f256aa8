"""Checks for the optional libraries that Umbel's extras install."""

from importlib.util import find_spec

from umbel.errors import InputError


def require(extra: str, *modules: str) -> None:
    """Raise an `InputError` with the command that installs `extra`, if a module is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"this needs {' and '.join(missing)}; in Umbel's source folder, run: "
            f'pip install ".[{extra}]"'
        )
