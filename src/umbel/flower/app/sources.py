"""Hashes an app's source files, to tell whether two copies of it have the same code."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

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
                source = path.read_bytes().replace(b"\r\n", b"\n")
                yield str(path.relative_to(app)), hashlib.sha256(source).hexdigest()
