"""Tells whether two copies of an app have the same code."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_DEEPEST_WITHOUT_CODE = 2  # as in src/company/, but not down a data set's folders


def source_hashes(app: Path) -> Iterator[tuple[str, str]]:
    """The hash of each Python file that the app could import from its folder."""
    for directory, folders, files in os.walk(app):
        here = Path(directory)
        modules = sorted(name for name in files if name.endswith(".py"))
        is_foreign = here != app and ("pyvenv.cfg" in files or "conda-meta" in folders)
        is_barren = not modules and len(here.relative_to(app).parts) > _DEEPEST_WITHOUT_CODE
        folders[:] = [] if is_foreign or is_barren else sorted(filter(str.isidentifier, folders))
        for path in (here / name for name in modules if not is_foreign):
            with suppress(OSError):  # such as an editor's lock, which is a link to nowhere
                source = path.read_bytes().replace(b"\r\n", b"\n")
                yield str(path.relative_to(app)), hashlib.sha256(source).hexdigest()
