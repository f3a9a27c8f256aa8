"""The public description of a file of examples. This module imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from umbel.files import File


@dataclass(frozen=True, slots=True)
class DataFile:
    """A table or a LIBSVM file of examples, and how to read it."""

    path: File
    _: KW_ONLY
    label: str | None = None
    """The column of labels, by name or by number from 1. By default the last."""
    drop: Sequence[str] = ()
    decimal: str | None = None
    header: bool | None = None
    skip_broken_rows: bool = False
