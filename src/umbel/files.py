"""The files that users give and get, and the limits on them. docs/formats.md lists both."""

import difflib
import io
import json
import os
import re
import stat
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.memory import check_memory, refusing_memory_errors
from umbel.scanning import toml_syntax
from umbel.units import MB, format_bytes, format_some

File = str | os.PathLike[str]


class Limit(NamedTuple):
    """The largest file of one kind that is read."""

    kind: str
    max_bytes: int
    advice: str = "check that it is the right file"
    max_items: int | None = None
    """In TOML and JSON: the most values, lists and tables together."""


SETTINGS = Limit("a file of settings", 20 * MB, max_items=1_000_000)
CREDENTIAL = Limit("a certificate, a key or a roster", 20 * MB)
FLEET = Limit("a fleet file", 250 * MB)
MATRIX = Limit("a latency matrix", 500 * MB)
PINGS = Limit("the output of ping", 500 * MB, "give a part of it")
EXAMPLES = Limit("a file of examples", 4000 * MB, "load it in Python, and use umbel.estimators")
NETWORK = Limit("an ONNX model", 200 * MB, "use a smaller network")
PLAN = Limit("a plan", 500 * MB, max_items=10_000_000)
RECORD = Limit("a record of a run", 1000 * MB)

MAX_NESTING = 100
MAX_DIGITS = 4300  # Python neither reads nor writes a longer whole number

_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
_TOO_LONG = f"it has a number of over {MAX_DIGITS:,} digits"
_TOO_LARGE = 10**MAX_DIGITS
_NEXT_KEY = r"[ \t]*+[\w-]++[ \t]*+"
_DOT_IN_KEY = re.compile(rf"\.(?={_NEXT_KEY}[.=])")
_DEEP_KEY = re.compile(rf"\.(?:{_NEXT_KEY}\.){{{MAX_NESTING}}}")
_LONG_NUMBER = re.compile(rf"[0-9](?<!\w.)\w{{{10 * MAX_DIGITS}}}")  # in any base, with underscores

_COPIES = 3  # of a file's content, which are held at once while it is decoded
_MAX_DEVICE_BYTES = MB  # a terminal gives less, and /dev/zero never ends
_MAX_SUGGESTED_LENGTH = 200
_MAX_SUGGESTED_AMONG = 100_000
# The memory for a parsed value, and for a list or a table. tomllib keeps two sets for each table.
_BYTES_A_VALUE, _BYTES_A_JSON_TABLE, _BYTES_A_TOML_TABLE = 80, 150, 1000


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
        with file.open("rb") as stream, refusing_memory_errors(file):
            status = os.fstat(stream.fileno())
            check_size(status.st_size, limit, file)
            check_memory(_COPIES * status.st_size, file)
            content = io.BytesIO()
            while chunk := stream.read(MB):
                content.write(chunk)
                if (size_bytes := content.tell()) > status.st_size:  # a pipe states no size
                    if stat.S_ISCHR(status.st_mode) and size_bytes > _MAX_DEVICE_BYTES:
                        raise InputError(f"{file} is a device; give a file or a pipe")
                    check_size(size_bytes, limit, file)
                    check_memory((_COPIES - 1) * size_bytes, file)
            return content.getvalue()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def check_size(size_bytes: int, limit: Limit, owner: object) -> None:
    """Refuse what is larger than its kind may be."""
    if size_bytes > limit.max_bytes:
        raise InputError(
            f"{owner} is over {format_bytes(limit.max_bytes)}, the most for {limit.kind}; "
            + limit.advice
        )


def read_text(file: Path, limit: Limit) -> str:
    """Read text as an editor, a spreadsheet or a shell saves it. Its lines then end in LF."""
    with refusing_memory_errors(file):
        text = _decode(read_bytes(file, limit))
        if "\0" in text:
            raise InputError(f"{file} is not text; save it as plain text or CSV, in UTF-8")
        return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")  # a guess could take a short one for cp1252
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

    guess = from_bytes(content, cp_isolation=["utf_16", "cp1252"], threshold=1, steps=1).best()
    return "\0" if guess is None else str(guess)


def read_toml(file: Path, limit: Limit = SETTINGS) -> dict[str, Any]:
    """Read a TOML file."""
    try:
        with refusing_memory_errors(file):
            return parse_toml(read_text(file, limit), limit, file)
    except ValueError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None


def parse_toml(text: str, limit: Limit = SETTINGS, owner: object = "it") -> dict[str, Any]:
    """Raises `ValueError` with the cause for what is wrong, and `InputError` for too much."""
    values = tables = 0
    for syntax in toml_syntax(text):
        if _DEEP_KEY.search(syntax):  # tomllib's time and memory grow with the square of its parts
            raise ValueError(_TOO_DEEP)
        if _LONG_NUMBER.search(syntax):  # tomllib takes 120 bytes for each digit
            raise ValueError(_TOO_LONG)
        values += syntax.count(",") + syntax.count("=")
        tables += syntax.count("[") - syntax.count("[[") + syntax.count("{")
        tables += len(_DOT_IN_KEY.findall(syntax))
        _check_items(values + tables, limit, owner)
    check_memory(values * _BYTES_A_VALUE + tables * _BYTES_A_TOML_TABLE, owner)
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


def _check_items(count: int, limit: Limit, owner: object) -> None:
    if limit.max_items and count > limit.max_items:
        raise InputError(
            f"{owner} has over {limit.max_items:,} values, lists and tables, "
            f"the most for {limit.kind}; {limit.advice}"
        )


def _lookalike(text: str, complaint: str) -> str:
    """Name what a word processor or a web page has put in place of a space, a quote or a minus."""
    if place := re.search(r"at line (\d+), column (\d+)", complaint):
        line = re.match(rf"(?:.*+\n){{{int(place[1]) - 1}}}+(.*)", text)
        found = line[1][int(place[2]) - 1 :][:1] if line else ""
        if not found.isascii() and not found.isalnum():
            return f"; that is a {unicodedata.name(found, ascii(found)).lower()}, so type it anew"
    return ""


def read_json(file: Path, limit: Limit) -> Any:
    """Read a JSON file. Raises as `parse_toml` does."""
    content = read_bytes(file, limit)
    check_json_size(content, limit, file)
    with refusing_memory_errors(file):
        return parse_json(content)


def check_json_size(content: bytes, limit: Limit, owner: object) -> None:
    """Refuse JSON with more items than its kind may have, or than fit in memory."""
    if len(content) > MB:  # less can pass neither, and a log has millions of short records
        values = content.count(b",") + content.count(b":")
        tables = content.count(b"[") + content.count(b"{")
        _check_items(values + tables, limit, owner)
        check_memory(values * _BYTES_A_VALUE + tables * _BYTES_A_JSON_TABLE, owner)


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
    for _ in range(MAX_NESTING + 1):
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
    is_quick = len(word) <= _MAX_SUGGESTED_LENGTH and len(known) <= _MAX_SUGGESTED_AMONG
    close = difflib.get_close_matches(word, known, n=1) if is_quick else []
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
