"""Walks through a large text a block of lines at a time, for the readers of tables.

Split all at once, a text of short lines or cells takes 20 times its own size as Python objects.
"""

from collections.abc import Iterator
from itertools import chain, compress

SEPARATORS = "\t;|, "
"""The characters that may separate the cells of a table, with the least ambiguous first."""

SAMPLE_LINES = 100_000
"""A reader looks at no more than this many lines to detect a file's format."""

NumberedLine = tuple[int, str]

_BLOCK_CHARACTERS = 2**18


def blocks(text: str, first: int = 1) -> Iterator[tuple[int, str]]:
    """Split the text into blocks of whole lines, each with the number of its first line.

    `first` is the number of the text's first line. A block lacks its last line end.
    """
    start = 0
    while (end := text.find("\n", start + _BLOCK_CHARACTERS)) >= 0:
        yield first, text[start:end]
        first += text.count("\n", start, end) + 1
        start = end + 1
    yield first, text[start:].removesuffix("\n")


def nonblank_blocks(text: str, first: int = 1) -> Iterator[list[NumberedLine]]:
    """The lines that are not blank, with their numbers, some thousands at a time."""
    for number, block in blocks(text, first):
        if not block.isspace():
            lines = block.split("\n")
            yield list(compress(enumerate(lines, number), map(str.strip, lines)))


def nonblank_lines(text: str, first: int = 1) -> Iterator[NumberedLine]:
    """The lines that are not blank, with their numbers, one at a time."""
    return chain.from_iterable(nonblank_blocks(text, first))


def has_more_cells(line: str, limit: int) -> bool:
    """Whether any of the `SEPARATORS` would split the line into more than `limit` cells."""
    return len(line) >= limit and (
        any(line.count(separator) >= limit for separator in SEPARATORS.strip(" "))
        or len(line.split(maxsplit=limit)) > limit
    )
