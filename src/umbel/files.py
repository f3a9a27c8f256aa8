"""The text files that users give and get."""

import difflib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.units import format_some


def read_text(file: Path) -> str:
    """Read a table or a program's output, as an editor, a spreadsheet or a shell saves it."""
    from charset_normalizer import from_bytes

    content = read_bytes(file)
    try:
        text: object = content.decode("utf-8-sig")  # a guess could take a short one for cp1252
    except UnicodeDecodeError:
        text = from_bytes(content, cp_isolation=["utf_16", "cp1252"], threshold=1, steps=1).best()
    if text is None or "\0" in str(text):
        raise InputError(f"{file} is not text; save it as CSV or plain text, in UTF-8")
    return str(text)


def read_toml(file: Path) -> dict[str, Any]:
    """Read a TOML file."""
    try:
        return tomllib.loads(
            read_bytes(file).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None


def check_format(found: object, known: int, owner: object) -> None:
    """Refuse a file in a version of its format that this release does not read."""
    if found != known:
        raise InputError(
            f"{owner} has format {found!r}, and this Umbel reads format {known}; upgrade Umbel"
        )


def suggest(word: str, known: Sequence[str], lead: str) -> str:
    """The hint for a word that is not among those known: the nearest, or else `lead` and a list."""
    close = difflib.get_close_matches(word, known, n=1)
    return f'did you mean "{close[0]}"?' if close else f"{lead} {format_some(known, 20) or 'none'}"


def read_bytes(file: Path) -> bytes:
    """Read any file."""
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def write_new(file: Path, text: str, flag: str = "--out") -> None:
    """Write a file that does not exist yet."""
    try:
        with file.expanduser().open("x", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
    except FileExistsError:
        raise InputError(f"{file} exists already; give {flag} a new name") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
