"""Parses TOML and JSON within the limits of docs/formats.md, and checks format versions.

The parsers themselves report deep nesting and long numbers. The text is measured beforehand only
for what would make a parser run out of memory or time.
"""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.files import SETTINGS, FileLimit, read_bytes, read_text
from umbel.memory import check_memory, refusing_memory_errors
from umbel.units import MB

MAX_KEY_PARTS = 100
"""tomllib's time and memory grow with the square of the number of parts in a dotted key."""
MAX_NUMBER_LENGTH = 43_000
"""tomllib takes 120 bytes of memory for each character of a number."""

_TOO_DEEP = "it is nested too deeply"
_TOO_LONG = "it has a number of over 4,300 digits"  # Python's limit for converting an integer

# The memory for a parsed value, and for a list or a table. tomllib keeps two sets for each table.
_BYTES_PER_VALUE, _BYTES_PER_JSON_TABLE, _BYTES_PER_TOML_TABLE = 80, 150, 1000

# A string that is not closed matches too. Otherwise each of its quotes would begin a new search.
_STRING = (
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?"
)
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|#[^\n]*+", re.DOTALL)
_TOML_CHUNK = re.compile(
    rf"""(?:[^"'#]{{1,1000}}+|{_STRING_OR_COMMENT.pattern}){{1,1000}}""", re.DOTALL
)
_KEY_PART = r"[ \t]*+[\w-]++[ \t]*+"
_DOT_IN_KEY = re.compile(rf"\.(?={_KEY_PART}[.=])")
_LONG_KEY = re.compile(rf"\.(?:{_KEY_PART}\.){{{MAX_KEY_PARTS}}}")
_LONG_NUMBER = re.compile(rf"[0-9](?<!\w.)\w{{{MAX_NUMBER_LENGTH}}}")  # any base, with underscores


def read_toml(file: Path, limit: FileLimit = SETTINGS) -> dict[str, Any]:
    """Read a TOML file. Raises `InputError` for anything that is wrong with it."""
    try:
        with refusing_memory_errors(file):
            return parse_toml(read_text(file, limit), limit, file)
    except ValueError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None


def parse_toml(text: str, limit: FileLimit = SETTINGS, owner: object = "it") -> dict[str, Any]:
    """Parse TOML. Raises `ValueError` if it is invalid, and `InputError` if it is too large."""
    _check_toml_size(text, limit, owner)
    try:
        with _explaining_python_limits():
            document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{error}{_lookalike_hint(text, error)}") from None
    check_printable(document)  # tomllib puts no limit on dotted keys or on hexadecimal numbers
    return document


def read_json(file: Path, limit: FileLimit) -> Any:
    """Read a JSON file. Raises `ValueError` if it is invalid, and else `InputError`."""
    content = read_bytes(file, limit)
    check_json_size(content, limit, file)
    with refusing_memory_errors(file):
        return parse_json(content)


def parse_json(content: bytes | str) -> Any:
    """Parse JSON in UTF-8, UTF-16 or UTF-32. Raises `ValueError` if it is invalid."""
    with _explaining_python_limits():
        return json.loads(content)


def check_printable(value: object) -> None:
    """Raise `ValueError` for a value that is too deep or too long to quote in an error message."""
    with _explaining_python_limits():
        repr(value)


def check_format(found: object, known: int, owner: object) -> None:
    """Refuse a file whose format version is `found`, unless this release reads that version."""
    if found != known:
        fix = "upgrade Umbel" if type(found) is int and found > known else "mend that"
        raise InputError(
            f"{owner} has format {found!r}, and this Umbel reads format {known}; {fix}"
        )


def check_json_size(content: bytes, limit: FileLimit, owner: object) -> None:
    """Refuse JSON that has more items than `limit` allows, or than fit in memory."""
    if len(content) > MB:  # a shorter text passes both checks, and a log has millions of those
        values = content.count(b",") + content.count(b":")
        tables = content.count(b"[") + content.count(b"{")
        _check_item_count(values + tables, limit, owner)
        check_memory(values * _BYTES_PER_VALUE + tables * _BYTES_PER_JSON_TABLE, owner)


def _check_toml_size(text: str, limit: FileLimit, owner: object) -> None:
    """Estimate from the punctuation what tomllib would need, a chunk of the text at a time."""
    values = tables = 0
    for chunk in _TOML_CHUNK.finditer(text):
        syntax = _STRING_OR_COMMENT.sub("s", chunk[0])
        if _LONG_KEY.search(syntax):
            raise ValueError(f"it has a dotted key of over {MAX_KEY_PARTS} parts")
        if _LONG_NUMBER.search(syntax):
            raise ValueError(_TOO_LONG)
        values += syntax.count(",") + syntax.count("=")
        tables += syntax.count("[") - syntax.count("[[") + syntax.count("{")
        tables += len(_DOT_IN_KEY.findall(syntax))
        _check_item_count(values + tables, limit, owner)
    check_memory(values * _BYTES_PER_VALUE + tables * _BYTES_PER_TOML_TABLE, owner)


def _check_item_count(count: int, limit: FileLimit, owner: object) -> None:
    if limit.max_items and count > limit.max_items:
        raise InputError(
            f"{owner} has over {limit.max_items:,} values, lists and tables, "
            f"the most for {limit.kind}; {limit.advice}"
        )


@contextmanager
def _explaining_python_limits() -> Iterator[None]:
    """Reword Python's errors about recursion and long integers, which advise a programmer."""
    try:
        yield
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        if type(error) is not ValueError:  # the parsers' syntax errors are subclasses
            raise
        raise ValueError(_TOO_LONG) from None


def _lookalike_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Name the character at the error, if it only looks like a space, a quote or a minus.

    Word processors and web pages put such characters into text that is copied from them.
    """
    if place := re.search(r"at line (\d+), column (\d+)", str(error)):
        line = re.match(rf"(?:.*+\n){{{int(place[1]) - 1}}}+(.*)", text)
        found = line[1][int(place[2]) - 1 :][:1] if line else ""
        if not found.isascii() and not found.isalnum():
            return f"; that is a {unicodedata.name(found, ascii(found)).lower()}, so type it anew"
    return ""
