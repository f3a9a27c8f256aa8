"""Plain lines of output, with text from users and apps made fit for a terminal."""

import re
import sys
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def with_notes(message: str, error: BaseException) -> str:
    """A message, and below it the advice that has been added to an exception."""
    return "\n".join([message, *getattr(error, "__notes__", [])])


def note(*remarks: str) -> None:
    """Print remarks on standard error, apart from the result."""
    for remark in remarks:
        print(printable(f"note: {remark}"), file=sys.stderr)


def print_json(result: object) -> None:
    """Print what `--json` asks for."""
    from umbel.runs.folder import to_json

    print(to_json(result))


def wrote(file: Path) -> None:
    """Say on standard error that a file has been written."""
    print(printable(f"Wrote {file}"), file=sys.stderr)


def print_result(result: object, text: str, *, as_json: bool) -> None:
    """Print a result as JSON, or else as this line of text."""
    if as_json:
        print_json(result)
    else:
        print(printable(text))


def short_path(path: Path) -> str:
    """A path relative to the working directory, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
