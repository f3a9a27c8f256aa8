"""Reads a trace: a table with a row for each interval in which a device was online."""

import csv
import re
from array import array
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from umbel.datasets.header import TableRow, is_note
from umbel.errors import InputError
from umbel.files import TRACE, read_text
from umbel.fleet.schedules import DAY_MS, MAX_MS, OnlineIntervals, fold_name
from umbel.fleet.trace_times import UNIT_WORDS, CellError, is_time, parse_times
from umbel.memory import check_memory
from umbel.scanning import SEPARATORS, has_more_cells, nonblank_lines
from umbel.units import format_some

MAX_LINES = 10_000_000
MAX_COLUMNS = 20_000

_BYTES_PER_LINE = 350
_SAMPLE_ROWS = 200
_UNIT = re.compile(rf"-|[(\[]?({'|'.join(UNIT_WORDS)})[)\]]?", re.IGNORECASE)
_OPEN_QUOTE = re.compile(r'(^|[,;|\t])"[^"]*+$')
_FORM = "give it the columns device, start and end, and a row for each time that a device is online"
_HEADINGS = {
    "start": ("start", "started", "from", "begin", "since", "online", "connected"),
    "end": ("end", "ended", "to", "until", "stop", "finish", "offline", "disconnected"),
    "device": ("device", "client", "node", "phone", "host", "user", "name", "id"),
}
_DEVICE_IDS = (["device"], ["device", "id"])


class Trace(NamedTuple):
    """The intervals of a file."""

    intervals: OnlineIntervals
    origin_ms: int | None
    """If the file has dates, the earliest, since 1970. The intervals count from it."""
    remarks: list[str]


class _Columns(NamedTuple):
    device: int | None
    start: int
    end: int
    header: list[str]
    units: Sequence[str] = ()
    """The texts that may give the unit: the two headings, or a row of units below them."""


def read_trace(file: Path, unit: str | None, zone: tzinfo) -> Trace:
    """Read a trace. `unit` is that of its bare numbers, and `zone` that of its dates."""
    text = read_text(file, TRACE)
    if (lines := text.count("\n")) > MAX_LINES:
        raise InputError(f"{file} has over {MAX_LINES:,} lines, the most for a trace; shorten it")
    check_memory(lines * _BYTES_PER_LINE, file)
    try:
        trace = _parse(text, unit, zone)
    except ValueError as error:
        raise InputError(f"{file}: {error}") from None
    return trace._replace(remarks=[f"{file.name}: {remark}" for remark in trace.remarks])


def _parse(text: str, unit: str | None, zone: tzinfo) -> Trace:
    samples = {s: list(islice(_rows(text, s), _SAMPLE_ROWS)) for s in SEPARATORS}
    with_header = [s for s in SEPARATORS.strip(" ") if any(map(_named_columns, samples[s][:1]))]
    # A title can look like a header, so the other separators still compete. Not so spaces, which
    # would split a date that Umbel cannot read into numbers that it can.
    candidates = [*with_header, *(SEPARATORS.strip(" ") if with_header else SEPARATORS)]
    separator = max(candidates, key=lambda s: sum(_is_interval(row) for row in samples[s]))
    columns, first_line = _find_columns(samples[separator])
    names, cells, lines, remarks = _intervals(_rows(text, separator), columns, first_line)
    try:
        seconds, are_dates = parse_times(cells, unit or _unit_in(columns), zone, separator)
        times = np.round(seconds.clip(max=1e15) * 1000).astype(np.int64).reshape(-1, 2)
        if (is_reversed := times[:, 1] < times[:, 0]).any():
            cause = "is before the interval's start; give its end, with the day if that is later"
            raise CellError(2 * int(is_reversed.argmax()) + 1, cause)
        is_empty = times[:, 0] == times[:, 1]
        if is_empty.all():
            raise ValueError(
                "all of its intervals end when they start, so no device is ever online"
            )
        origin_ms = int(times[~is_empty].min()) if are_dates else None
        times = np.where(is_empty[:, None], 0, times - (origin_ms or 0))
        if times.max() > MAX_MS:
            raise CellError(
                int(times.argmax()),
                f"is over {MAX_MS // DAY_MS:,} days after the start; mend it, or give the trace "
                "its unit",
            )
    except CellError as error:
        cell = cells[error.index][:40]
        raise ValueError(f'line {lines[error.index // 2]}: "{cell}" {error}') from None
    folded = {name: fold_name(name) for name in set(names)}
    row_of = {name: row for row, name in enumerate(sorted({*folded.values()}, key=_natural_order))}
    if len(row_of) < len(folded):
        remarks.append("names that differ only in case or spacing count as one device")
    rows = np.fromiter((row_of[folded[name]] for name in names), np.int64, len(names))
    return Trace(OnlineIntervals(tuple(row_of), rows, times[:, 0], times[:, 1]), origin_ms, remarks)


def _rows(text: str, separator: str) -> Iterator[TableRow]:
    for number, line in nonblank_lines(text):
        if has_more_cells(line, MAX_COLUMNS):
            raise ValueError(f"line {number} has over {MAX_COLUMNS:,} values; {_FORM}")
        if '"' not in line:
            cells = line.split(separator.strip(" ") or None)
        elif line.count('"') % 2 and _OPEN_QUOTE.search(line):
            raise ValueError(f"line {number} opens a quote that it does not close")
        else:
            try:
                (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
            except csv.Error:
                cells = [line]
        if any(cells := [cell.strip() for cell in cells]):
            yield TableRow(number, cells)


def _is_interval(row: TableRow) -> bool:
    return not _is_comment_or_total(row.cells[0]) and sum(map(is_time, row.cells[:100])) >= 2


def _words(heading: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", heading[:100])]


def _find_columns(sample: Sequence[TableRow]) -> tuple[_Columns, int]:
    """The columns, and the number of the first line below the header or the titles."""
    first = next((index for index, row in enumerate(sample) if _is_interval(row)), None)
    above = sample[:first]
    for row, below in reversed(list(zip(above, [*above[1:], None], strict=False))):
        if columns := _named_columns(row):
            units = [c for i, c in enumerate(below.cells) if i in columns[1:3]] if below else []
            if below and units and all(_UNIT.fullmatch(cell) for cell in units):
                return columns._replace(units=[*columns.units, *units]), below.line + 1
            return columns, row.line + 1
    if first is None:
        raise ValueError(f"it has no row with two times; {_FORM}")
    filled = [index for index, cell in enumerate(sample[first].cells) if cell]
    for line, cells in sample[:first]:
        if not is_note(cells, len(filled)) and sum(map(bool, cells)) > 1:
            raise ValueError(f"line {line} is neither an interval nor a header for one; {_FORM}")
    if len(filled) > 3:
        raise ValueError(f"it has {len(filled)} columns and no header; {_FORM}")
    device = filled[0] if len(filled) == 3 else None
    return _Columns(device, filled[-2], filled[-1], []), sample[first].line


def _named_columns(row: TableRow) -> _Columns | None:
    """The columns that a row names, if it is a header. The most telling word decides."""
    words = [_words(cell) for cell in row.cells]
    found, repeated = dict[str, int](), list[str]()
    for role, known in _HEADINGS.items():
        free = [index for index in range(len(words)) if index not in found.values()]
        matches = ([index for index in free if word in words[index]] for word in known)
        if match := next(filter(None, matches), None):
            found[role] = match[0]
            repeated += [role] if len(match) > 1 else []
    if "start" not in found or "end" not in found:
        return None
    if repeated and (repeated[0] != "device" or words[found["device"]] not in _DEVICE_IDS):
        raise ValueError(f"line {row.line} has several columns for the {repeated[0]}; {_FORM}")
    before = [i for i in range(min(found["start"], found["end"])) if row.cells[i]]
    device = found.get("device", before[0] if len(before) == 1 else None)
    if device is None and sum(map(bool, row.cells)) > 2:
        raise ValueError(f"line {row.line} names no column as the device; {_FORM}")
    start, end = found["start"], found["end"]
    return _Columns(device, start, end, row.cells, (row.cells[start], row.cells[end]))


def _unit_in(columns: _Columns) -> str | None:
    """The unit that the header gives, as in `start (min)`."""
    units = {UNIT_WORDS[w] for text in columns.units for w in _words(text) if w in UNIT_WORDS}
    if len(units) > 1:
        raise ValueError("its header has two units; give the start and the end in the same one")
    return units.pop() if units else None


def _intervals(
    rows: Iterator[TableRow], columns: _Columns, first_line: int
) -> tuple[list[str], list[str], Sequence[int], list[str]]:
    """Each interval's device, its start and end in one flat list, its line, and any remarks."""
    device, start, end, header, _ = columns
    used = [start, end] if device is None else [device, start, end]
    width = max(len(header), max(used) + 1)
    names, times, lines, notes = [], list[str](), array("q"), array("q")
    for line, cells in rows:
        if line < first_line or cells == header:
            continue
        cells.extend([""] * (width - len(cells)))
        is_title = not (cells[start] or cells[end]) and sum(map(bool, cells)) == 1
        if is_title or _is_comment_or_total(cells[0]):
            notes.append(line)
        elif any(cells[width:]) or not all(cells[index] for index in used):
            problem = "more values than columns" if any(cells[width:]) else "an empty cell"
            raise ValueError(f"line {line} has {problem}; {_FORM}")
        else:
            names.append("" if device is None else cells[device])
            times += cells[start], cells[end]
            lines.append(line)
    if not names:
        raise ValueError(f"it has no row with two times; {_FORM}")
    remarks = [f"skipped text that is no interval, on line {format_some(notes)}"] if notes else []
    if unused := [cell for index, cell in enumerate(header) if cell and index not in used]:
        remarks.append(f"every row counts as online, whatever it has under {format_some(unused)}")
    return names, times, lines, remarks


@lru_cache(1024)
def _is_comment_or_total(first_cell: str) -> bool:
    return is_note([first_cell, "0"], 2)


def _natural_order(name: str) -> tuple[str, str]:
    """Sorts "phone-9" before "phone-10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
