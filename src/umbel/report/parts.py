"""The parts of a page. Their text is plain, and is escaped when the page is rendered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

Unit = Literal["text", "id", "count", "seconds", "bytes", "share", "rate"]


@dataclass(frozen=True, slots=True)
class Finding:
    """A sentence or two that a reader should not miss."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Drawing:
    """A figure in Plotly's JSON format. Two narrow ones are shown side by side."""

    kind: ClassVar = "drawing"
    title: str
    traces: Sequence[dict[str, Any]]
    layout: dict[str, Any]
    caption: str = ""
    is_narrow: bool = False


@dataclass(frozen=True, slots=True)
class Cell:
    """Text in a table, on a background that darkens with `shade`, from 0 to 1."""

    text: str
    shade: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class StaticTable:
    """A short table. The columns in `prose` hold text, and the others numbers."""

    kind: ClassVar = "table"
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    title: str = ""
    caption: str = ""
    prose: Sequence[int] = (0,)
    marked_row: int | None = None


@dataclass(frozen=True, slots=True)
class Column:
    """A column of a `Listing`. None is a value that is not known."""

    heading: str
    unit: Unit
    values: Sequence[str | float | None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Listing:
    """A table of any length. The browser sorts and searches it, and shows a few rows at a time."""

    kind: ClassVar = "listing"
    title: str
    columns: Sequence[Column]
    caption: str = ""
    sorted_by: int | None = None
    """The index of the column to sort by at first, in descending order."""


@dataclass(frozen=True, slots=True)
class Paragraph:
    """Running text."""

    kind: ClassVar = "paragraph"
    text: str


@dataclass(frozen=True, slots=True)
class Excerpt:
    """Text that keeps its lines, such as a traceback, folded under a title."""

    kind: ClassVar = "excerpt"
    title: str
    text: str


Part = Drawing | StaticTable | Listing | Paragraph | Excerpt


@dataclass(frozen=True, slots=True)
class Section:
    """The parts under one heading."""

    title: str
    parts: Sequence[Part]


@dataclass(frozen=True, slots=True, kw_only=True)
class HtmlPage:
    """A whole page."""

    title: str
    findings: Sequence[Finding]
    sections: Sequence[Section]
    subtitle: str = ""
    figures: Sequence[tuple[str, str]] = ()
    """The key numbers, as labels with values, shown below the findings."""
    figures_caption: str = ""
    """Says how the key numbers are defined, where their labels cannot."""
    subpages: Sequence["HtmlPage"] = ()
    """Pages that are shown collapsed at the end."""
