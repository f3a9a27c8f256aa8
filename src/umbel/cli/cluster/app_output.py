"""Turns what an app and its libraries print into log records."""

import logging
import re
from collections.abc import Iterable, Iterator

APP_LOGGER = logging.getLogger("umbel.app")

_MAX_CHARACTERS = 16_000  # of one record, which is otherwise split
_TRACEBACK = "Traceback (most recent call last):"
# As Flower and `logging.basicConfig` begin a line.
_LEVEL = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) ?: *")
_WARNING = re.compile(r"\S.*?:\d+: \w*Warning: ")


def log_output(fd: int) -> None:
    """Log all that is written to a pipe, until it closes. A carriage return also ends a line."""
    with open(fd, encoding="utf-8", errors="backslashreplace") as pipe:
        for level, text in records_in(iter(lambda: pipe.readline(_MAX_CHARACTERS), "")):
            APP_LOGGER.log(level, text)


def records_in(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The level and the text of each record. A traceback is one record, up to its exception."""
    traceback = ""
    for line in lines:
        if traceback or line.rstrip() == _TRACEBACK:
            is_last = bool(traceback) and not line.startswith(" ")
            traceback += line
            if is_last or len(traceback) >= _MAX_CHARACTERS:
                yield logging.ERROR, traceback.rstrip()
                traceback = ""
            continue
        level = logging.WARNING if _WARNING.match(line) else logging.INFO
        if match := _LEVEL.match(line):
            level, line = logging.getLevelNamesMapping()[match[1]], line[match.end() :]
        if text := line.rstrip():
            yield level, text
    if traceback:
        yield logging.ERROR, traceback.rstrip()
