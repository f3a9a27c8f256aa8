"""Notices which files a client's call writes. A checkpoint cannot hold state that is kept there."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from umbel.flower.calls import WrittenFiles

_NOT_THE_APPS = ("/__pycache__/", "/.cache/")


class FileWatch:
    """The files of one call. One that it only appends to, such as a log, does not count."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._written: dict[str, None] = {}

    def written(self) -> WrittenFiles | None:
        """What the call has written, apart from temporary files that are gone."""
        kept = [
            path
            for path in self._written
            if not any(part in path for part in _NOT_THE_APPS)
            and (
                Path(path).is_file()
                or not path.startswith((tempfile.gettempdir(), "/dev/", "/proc/"))
            )
        ]
        rewritten = next((path for path in kept if path in self._read), None)
        return WrittenFiles(frozenset(map(os.path.dirname, kept)), rewritten) if kept else None

    def opened(self, file: object, flags: int) -> None:
        """Record that the call is about to open a file, with the flags of `os.open`."""
        if flags & os.O_APPEND or not isinstance(file, str | os.PathLike):
            return
        path, access = os.path.abspath(file), flags & os.O_ACCMODE  # noqa: PTH100
        is_first_read = (
            access != os.O_WRONLY and not flags & os.O_TRUNC and path not in self._written
        )
        if is_first_read and os.path.isfile(path) and os.path.getsize(path):  # noqa: PTH113, PTH202
            self._read.add(path)
        if access != os.O_RDONLY:
            self._written[path] = None


_present: ContextVar[FileWatch | None] = ContextVar("file_watch", default=None)


@contextmanager
def watching_files() -> Iterator[FileWatch]:
    """Watch the files that this thread opens."""
    _hook_opening()
    if hasattr(torch := sys.modules.get("torch"), "save"):
        _hook_saving(torch)
    token = _present.set(watch := FileWatch())
    try:
        yield watch
    finally:
        _present.reset(token)


@functools.cache
def _hook_opening() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (watch := _present.get()):
            watch.opened(arguments[0], arguments[2])
        elif event == "os.rename" and (watch := _present.get()):
            watch.opened(arguments[1], os.O_WRONLY)

    sys.addaudithook(audit)


@functools.cache
def _hook_saving(torch: Any) -> None:
    """PyTorch opens the file in C++, where Python does not see it."""
    stock: Callable[..., None] = torch.save

    @functools.wraps(stock)
    def save(obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        if watch := _present.get():
            watch.opened(f, os.O_WRONLY)
        stock(obj, f, *args, **kwargs)

    torch.save = torch.serialization.save = save
