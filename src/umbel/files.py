"""The files that users give and get, and the limits on them. docs/formats.md lists both."""

import difflib
import io
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.units import MB, format_bytes, format_some

File = str | os.PathLike[str]


class Limit(NamedTuple):
    """The largest file of one kind that is read."""

    kind: str
    most_bytes: int
    advice: str = "check that it is the right file"


SETTINGS = Limit("a file of settings", 20 * MB)
CREDENTIAL = Limit("a certificate, a key or a roster", 20 * MB)
FLEET = Limit("a fleet file", 250 * MB)
MATRIX = Limit("a latency matrix", 500 * MB)
PINGS = Limit("the output of ping", 500 * MB, "give a part of it")
EXAMPLES = Limit("a file of examples", 4000 * MB, "load it in Python, and use umbel.estimators")
NETWORK = Limit("an ONNX model", 200 * MB, "use a smaller network")
PLAN = Limit("a plan", 500 * MB)
RECORD = Limit("a record of a run", 1000 * MB)

MOST_NESTING = 100
MOST_DIGITS = 4300  # Python neither reads nor writes a longer whole number

_TOO_DEEP = f"it is nested more than {MOST_NESTING} deep"
_TOO_LONG = f"it has a whole number of over {MOST_DIGITS:,} digits"
_TOO_LARGE = 10**MOST_DIGITS
_KEY = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_DEEP_KEY = rf"\.(?:[ \t]*+(?:{_KEY})[ \t]*+\.){{{MOST_NESTING}}}"


def user_path(given: object, name: str) -> Path:
    """The path that was given for the flag or key `name`, with `~` expanded.

    Afterwards, asking whether it exists raises nothing.
    """
    if not isinstance(given, str | os.PathLike) or not isinstance(text := os.fspath(given), str):
        raise InputError(f"{name} is {given!r}; give a path")
    try:
        # `Path.expanduser` raises for a name such as "~$data.csv", which is no user's home.
        path = Path(os.path.expanduser(text))  # noqa: PTH111
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(f"cannot use {text} for {name}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{name} is {text!r}; no path can hold those characters") from None
    return path


def read_bytes(file: Path, limit: Limit) -> bytes:
    """Read a file or a pipe. A file that is too large is refused before any of it is read."""
    try:
        with file.open("rb") as stream:
            check_size(os.fstat(stream.fileno()).st_size, limit, file)
            content = io.BytesIO()
            while chunk := stream.read(MB):
                content.write(chunk)
                check_size(content.tell(), limit, file)
            return content.getvalue()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def check_size(size_bytes: int, limit: Limit, owner: object) -> None:
    """Refuse what is larger than its kind may be."""
    if size_bytes > limit.most_bytes:
        raise InputError(
            f"{owner} is over {format_bytes(limit.most_bytes)}, the most for {limit.kind}; "
            + limit.advice
        )


def read_text(file: Path, limit: Limit) -> str:
    """Read text as an editor, a spreadsheet or a shell saves it. Its lines then end in LF."""
    content = read_bytes(file, limit)
    try:
        text = content.decode("utf-8-sig")  # a guess could take a short one for cp1252
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

        guess = from_bytes(content, cp_isolation=["utf_16", "cp1252"], threshold=1, steps=1).best()
        text = "\0" if guess is None else str(guess)
    if "\0" in text:
        raise InputError(f"{file} is not text; save it as plain text or CSV, in UTF-8")
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(file: Path, limit: Limit = SETTINGS) -> dict[str, Any]:
    """Read a TOML file."""
    try:
        return parse_toml(read_text(file, limit))
    except ValueError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError`, with the cause, for what is wrong or passes a limit."""
    # tomllib's time and memory grow with the square of a key's parts.
    if re.search(_DEEP_KEY, text):
        raise ValueError(_TOO_DEEP)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{error}{_lookalike(text, str(error))}") from None
    except ValueError:
        raise ValueError(_TOO_LONG) from None
    check_tree(document)
    return document


def _lookalike(text: str, complaint: str) -> str:
    """Name what a word processor or a web page has put in place of a space, a quote or a minus."""
    if place := re.search(r"at line (\d+), column (\d+)", complaint):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii() and not found.isalnum():
            return f"; that is a {unicodedata.name(found, ascii(found)).lower()}, so type it anew"
    return ""


def parse_json(content: bytes | str) -> Any:
    """As `parse_toml`. Bytes may be in any of JSON's encodings."""
    try:
        document = json.loads(content)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise
    except ValueError:
        raise ValueError(_TOO_LONG) from None
    check_tree(document)
    return document


def check_tree(document: object) -> None:
    """Raise `ValueError` for tables and lists that could not be walked or printed."""
    level = [document]
    for _ in range(MOST_NESTING + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, dict | list):
                for child in item.values() if isinstance(item, dict) else item:
                    if type(child) is int and abs(child) >= _TOO_LARGE:
                        raise ValueError(_TOO_LONG)
                    if isinstance(child, (dict, list)):
                        below.append(child)
        if not (level := below):
            return
    raise ValueError(_TOO_DEEP)


def check_format(found: object, known: int, owner: object) -> None:
    """Refuse a file in a version of its format that this release does not read."""
    if found != known:
        fix = "upgrade Umbel" if type(found) is int and found > known else "mend that"
        raise InputError(
            f"{owner} has format {found!r}, and this Umbel reads format {known}; {fix}"
        )


def folded(name: str) -> str:
    """A name without its case. An accent may be one character with its letter, or follow it."""
    return unicodedata.normalize("NFC", name).casefold()


def suggest(word: str, known: Sequence[str], lead: str) -> str:
    """The hint for a word that is not among those known: the nearest, or else `lead` and a list."""
    close = difflib.get_close_matches(word, known, n=1)
    return f'did you mean "{close[0]}"?' if close else f"{lead} {format_some(known, 20) or 'none'}"


def check_new(file: File, flag: str, suffix: str) -> None:
    """Refuse now what `write_new` would refuse after the work is done, or a reader later."""
    path = user_path(file, flag)
    if path.suffix.lower() != suffix:
        raise InputError(f"{flag} is {file}; give a name that ends in {suffix}")
    if os.path.lexists(path):
        raise InputError(f"{file} exists already; give {flag} a new name")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {file}: {path.parent} is no folder that can be written")


def write_new(file: File, text: str, flag: str = "--out") -> None:
    """Write a file that does not exist yet, whole or not at all."""
    path = user_path(file, flag)
    try:
        stream = path.open("x", encoding="utf-8", errors="backslashreplace")
        try:
            with stream:
                stream.write(text)
        except BaseException:
            path.unlink()  # a part of it would block the next try
            raise
    except FileExistsError:
        raise InputError(f"{file} exists already; give {flag} a new name") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
