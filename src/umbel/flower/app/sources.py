"""Hashes an app's source files, to tell whether two copies of it have the same code."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from umbel.flower.app.modules import is_own_module

# Deep enough to pass through src/company/, without walking all the folders of a data set.
_MAX_DEPTH_WITHOUT_CODE = 2


def source_hashes(app: Path) -> Iterator[tuple[str, str]]:
    """Yield the path and the hash of each Python file that the app could import from its folder."""
    for directory, folders, files in os.walk(app):
        here = Path(directory)
        modules = sorted(name for name in files if name.endswith(".py"))
        is_venv = here != app and ("pyvenv.cfg" in files or "conda-meta" in folders)
        is_data = not modules and len(here.relative_to(app).parts) > _MAX_DEPTH_WITHOUT_CODE
        folders[:] = [] if is_venv or is_data else sorted(filter(str.isidentifier, folders))
        for path in (here / name for name in modules if not is_venv):
            with suppress(OSError):  # such as an editor's lock file, which is a broken link
                yield str(path.relative_to(app)), _hash_of_source(path)


def imported_source_hashes(root: Path, *, without_main: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the path from `root` and the hash of each of the user's modules that is imported.

    A script's folder may be a home folder, full of files that have nothing to do with it.
    """
    for name, module in list(sys.modules.items()):
        if is_own_module(name) and not (without_main and name == "__main__"):
            with suppress(OSError, KeyError, TypeError):  # it has no file
                path = Path(vars(module)["__file__"])
                yield os.path.relpath(path, root), _hash_of_source(path)


def _hash_of_source(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
