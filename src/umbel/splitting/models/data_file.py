"""The public description of a file of examples. This module imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from umbel.files import File


@dataclass(frozen=True, slots=True)
class DataFile:
    """A table or a LIBSVM file of examples, and how to read it."""

    path: File
    label: str | None = field(default=None, kw_only=True)
    """The column of labels, by name or by number from 1. By default the last."""
    drop: Sequence[str] = field(default=(), kw_only=True)
    decimal: str | None = field(default=None, kw_only=True)
    header: bool | None = field(default=None, kw_only=True)
    skip_broken_rows: bool = field(default=False, kw_only=True)
