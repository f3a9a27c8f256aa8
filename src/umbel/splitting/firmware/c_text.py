"""Writes numbers, tables and functions as C.

Only numbers are written into the firmware, so a name in a user's file can never become code.
"""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np


def function(head: str, lines: Iterable[str]) -> str:
    """Define a static function."""
    return f"static {head} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def table(kind: str, name: str, items: Iterable[Any], filler: object = 0) -> str:
    """Define an array in flash. An empty one gets the `filler`, since C has no empty arrays."""
    return f"static const {kind} {name}[] IN_FLASH = {braces(list(items) or [filler])};\n"


def row(fields: Iterable[Any]) -> str:
    """Write the fields of a struct on one line. A tuple among them is a struct of its own."""
    return "{" + ",".join(row(f) if isinstance(f, tuple) else literal(f) for f in fields) + "}"


def braces(items: Iterable[Any]) -> str:
    """Write the items of an array, on as many lines as they need."""
    words = [f"{literal(item)}," for item in items]
    count = max(1, 96 // (max(map(len, words)) + 1))
    lines = (" ".join(words[start : start + count]) for start in range(0, len(words), count))
    return "{\n" + textwrap.indent("\n".join(lines), "    ") + "\n}"


def literal(item: Any) -> str:
    """Write a number. Any float becomes a `float`."""
    if isinstance(item, float | np.floating):
        with np.errstate(over="ignore"):
            value = float(np.float32(item))
        return f"{value:.8e}f".replace("inff", "INFINITY")
    return str(int(item) if isinstance(item, bool | np.bool_) else item)


def defines(**values: object) -> str:
    """Define a macro for each value."""
    texts = (literal(value).replace("\n", " \\\n") for value in values.values())
    return "".join(f"#define {name} {text}\n" for name, text in zip(values, texts, strict=True))
