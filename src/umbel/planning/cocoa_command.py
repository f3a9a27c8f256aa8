"""Writes the `umbel cocoa` command that follows a plan."""

import os
import shlex
from collections.abc import Iterator, Mapping

from umbel.files import File
from umbel.planning.scenario import flag_of

_WITHOUT_NEGATION = {"skip_broken_rows"}


def cocoa_command_line(data: File, settings: Mapping[str, object]) -> str:
    """Return the command for these keywords of `train_cocoa`, quoted for a POSIX shell."""
    path = os.fspath(data)
    words = (word for key, value in settings.items() for word in _words(key, value))
    return shlex.join(["umbel", "cocoa", f"./{path}" if path.startswith("-") else path, *words])


def _words(key: str, value: object) -> Iterator[str]:
    if value is True:
        yield flag_of(key)
    elif value is False:
        if key not in _WITHOUT_NEGATION:
            yield flag_of(f"no_{key}")
    elif value is not None:
        for item in value if isinstance(value, list | tuple) else [value]:
            yield from (flag_of(key), str(item))
