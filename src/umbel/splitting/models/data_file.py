"""The public description of a file of examples. This module imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from umbel.files import File

MAX_DATA_VALUES = 2 * 10**8


@dataclass(frozen=True, slots=True)
class DataFile:
    """A file of examples, and how to read it if it is a table."""

    path: File
    _: KW_ONLY
    label: str | None = None
    """The column of labels, by name or by number from 1. By default the last."""
    drop: Sequence[str] = ()
    decimal: str | None = None
    header: bool | None = None
    skip_broken_rows: bool = False
