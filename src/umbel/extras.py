"""The libraries that only an extra installs."""

from importlib.util import find_spec

from umbel.errors import InputError


def require(extra: str, *modules: str) -> None:
    """Name the install command, if one of these modules is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"this needs {' and '.join(missing)}; in Umbel's source folder, run: "
            f'pip install ".[{extra}]"'
        )
