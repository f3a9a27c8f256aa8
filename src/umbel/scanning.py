"""Walks through a large text a piece at a time, to measure it before it is parsed.

Split all at once, a text of short lines or cells takes 20 times its own size as Python's objects.
"""

import re
from collections.abc import Iterator
from itertools import chain, compress

SEPARATORS = "\t;|, "
"""What may stand between the cells of a table, with the least ambiguous first."""

SAMPLE_LINES = 100_000
"""A file's format is told from no more than this many of its first lines."""

NumberedLine = tuple[int, str]

_BLOCK_CHARACTERS = 2**18
# A string that is not closed matches too. Otherwise each of its quotes would begin a new search.
_STRING = (
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?"
)
_PROSE = re.compile(rf"{_STRING}|#[^\n]*+", re.DOTALL)
_TOML_PIECE = re.compile(rf"""(?:[^"'#]{{1,1000}}+|{_PROSE.pattern}){{1,1000}}""", re.DOTALL)


def blocks(text: str, first: int = 1) -> Iterator[tuple[int, str]]:
    """The text in pieces of whole lines, each with its first line's number and no last line end."""
    start = 0
    while (end := text.find("\n", start + _BLOCK_CHARACTERS)) >= 0:
        yield first, text[start:end]
        first += text.count("\n", start, end) + 1
        start = end + 1
    yield first, text[start:].removesuffix("\n")


def filled_blocks(text: str, first: int = 1) -> Iterator[list[NumberedLine]]:
    """The lines that are not blank, with their numbers, some thousands at a time."""
    for number, block in blocks(text, first):
        if not block.isspace():
            lines = block.split("\n")
            yield list(compress(enumerate(lines, number), map(str.strip, lines)))


def filled_lines(text: str, first: int = 1) -> Iterator[NumberedLine]:
    """The lines of `filled_blocks`, one at a time."""
    return chain.from_iterable(filled_blocks(text, first))


def has_more_cells(line: str, limit: int) -> bool:
    """Whether any of the `SEPARATORS` would split the line into more than `limit` cells."""
    return len(line) >= limit and (
        any(line.count(separator) >= limit for separator in SEPARATORS.strip(" "))
        or len(line.split(maxsplit=limit)) > limit
    )


def toml_syntax(text: str) -> Iterator[str]:
    """TOML in pieces, with one letter in place of each string and each comment."""
    return (_PROSE.sub("s", piece[0]) for piece in _TOML_PIECE.finditer(text))
