"""Reads a device's `availability` where it is a table: a daily cycle, or a trace in a file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import cache
from pathlib import Path
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
from pydantic import model_validator

from umbel.errors import InputError
from umbel.files import user_path
from umbel.fleet.schedules import DAY_MS, MAX_MS, OnlineIntervals, Schedule
from umbel.fleet.trace import Trace, read_trace
from umbel.fleet.trace_times import UNITS
from umbel.units import format_seconds, parse_choice, parse_seconds
from umbel.validation import InputModel, Text, parsed_by

DEFAULT_START = datetime(2025, 1, 1, tzinfo=UTC)

_TIME_OF_DAY = r"(\d{1,2})(?::([0-5]\d))?"
_HOURS = re.compile(rf"{_TIME_OF_DAY} ?(?:[-\N{{EN DASH}}]|to) ?{_TIME_OF_DAY}")
_UTC_OFFSET = re.compile(rf"(?:UTC|GMT)?(?:([+-]){_TIME_OF_DAY})?", re.IGNORECASE)
_MINUTES_A_DAY = 24 * 60

_Hours = tuple[tuple[int, int], ...]
"""The minutes of the day at which a device comes online and goes offline."""


def parse_start(value: object, name: str) -> datetime:
    """Read a date and a time, as TOML's own type or as text. Without an offset, it is in UTC."""
    try:
        start = datetime.fromisoformat(str(value) if isinstance(value, str | date) else "")
    except ValueError:
        start = None
    if not start or not 1970 <= start.year < 3000:
        raise InputError(f'{name} is "{value}"; give a time such as "2025-06-01 18:00+02:00"')
    return start.replace(tzinfo=start.tzinfo or UTC)


def _parse_hours(value: object, name: str) -> _Hours:
    hours = []
    for text in (value or [""]) if isinstance(value, list) else str(value).split(","):
        parts = match.groups("0") if (match := _HOURS.fullmatch(str(text).strip())) else "0000"
        start, end = (60 * int(parts[index]) + int(parts[index + 1]) for index in (0, 2))
        if start == end or start >= _MINUTES_A_DAY or end > _MINUTES_A_DAY:
            raise InputError(
                f'{name} is "{text}"; give the hours in which the device is online, such as '
                '"22:00-07:00", or "00:00-24:00" for all day'
            )
        hours.append((start, end))
    return tuple(sorted(hours))


def _parse_zone(value: object, name: str) -> tzinfo:
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if text and (match := _UTC_OFFSET.fullmatch(text)) and int(match[2] or 0) <= 14:
        offset = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    if text in (known := _zone_names()):
        return ZoneInfo(text)
    near = [zone for zone in known if text.lower() in (zone.lower(), zone.lower().split("/")[-1])]
    hint = f'did you mean "{near[0]}"?' if near else 'give one such as "Europe/Oslo" or "UTC+2"'
    raise InputError(f'{name} is "{value}", which is no time zone that this machine knows; {hint}')


@cache
def _zone_names() -> list[str]:
    return sorted(available_timezones() - {"localtime"})  # that one differs between machines


def _parse_length(value: object, name: str, minimum: float) -> float:
    if minimum <= (seconds := parse_seconds(value, name, allow_zero=True)) <= MAX_MS / 1000:
        return seconds
    raise InputError(f'{name} is "{value}"; give from {minimum} s to {MAX_MS // DAY_MS:,} days')


class AvailabilitySection(InputModel):
    """The table under a device's `availability`."""

    daily: Annotated[_Hours, parsed_by(_parse_hours)] = ()
    trace: Text | None = None
    time_zone: Annotated[object, parsed_by(_parse_zone)] = UTC
    spread: Annotated[float, parsed_by(_parse_length, minimum=0)] = 0.0
    unit: Annotated[str, parsed_by(parse_choice, choices=list(UNITS))] | None = None
    repeat: Annotated[float, parsed_by(_parse_length, minimum=1)] = 0.0

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if bool(self.daily) == bool(self.trace):
            raise ValueError('needs either daily = "22:00-07:00" or trace = "online.csv"')
        if self.daily and (extra := sorted(self.model_fields_set & {"unit", "repeat"})):
            raise ValueError(f"has {extra[0]}, which is only for a trace; leave it out")
        return self

    @property
    def zone(self) -> tzinfo:
        """`time_zone`, with its type."""
        assert isinstance(self.time_zone, tzinfo)
        return self.time_zone


def read_schedules(
    sections: Mapping[str, AvailabilitySection], folder: Path, start: datetime | None
) -> tuple[dict[str, Schedule], tuple[str, ...]]:
    """The schedule of each device that is named in `sections`, and remarks for the user.

    Without a `start`, the simulation begins at the earliest date in the traces, if they have any.
    """
    read_once, cycle_once = cache(_read_repeating), cache(_daily_intervals)
    traces = {}
    for name, section in sections.items():
        if section.trace:
            path = user_path(section.trace.replace("\\", "/"), f'the trace of device "{name}"')
            traces[name] = read_once(folder / path, section.unit, section.zone, section.repeat)
    origins = [trace.origin_ms for trace in traces.values() if trace.origin_ms is not None]
    start_ms = round((start or DEFAULT_START).timestamp() * 1000)
    start_ms = min(origins) if origins and not start else start_ms
    schedules = {}
    for name, section in sections.items():
        has_zone = "time_zone" in section.model_fields_set
        if trace := traces.get(name):
            intervals = trace.intervals
            offset_ms = 0 if trace.origin_ms is None else start_ms - trace.origin_ms
            if has_zone and trace.origin_ms is None:
                raise InputError(
                    f'device "{name}" has a time_zone, but {section.trace} has no dates, and so '
                    "counts from the simulation's start; leave out the time_zone"
                )
        else:
            intervals, offset_ms = cycle_once(section.daily), _time_of_day(start_ms, section.zone)
        schedules[name] = Schedule(
            intervals=intervals,
            offset_ms=offset_ms,
            spread_seconds=section.spread,
            daily=tuple("-".join(f"{m // 60:02}:{m % 60:02}" for m in h) for h in section.daily),
            time_zone=str(section.zone) if has_zone or section.daily else None,
            trace=section.trace,
        )
    return schedules, tuple(dict.fromkeys(r for trace in traces.values() for r in trace.remarks))


def _read_repeating(file: Path, unit: str | None, zone: tzinfo, repeat_seconds: float) -> Trace:
    trace, repeat_ms = read_trace(file, unit, zone), round(repeat_seconds * 1000)
    if repeat_ms and (length_ms := trace.intervals.length_ms) > repeat_ms:
        raise InputError(
            f"{file} lasts {format_seconds(length_ms / 1000)}, so it cannot repeat after "
            f"{format_seconds(repeat_seconds)}; give a longer repeat"
        )
    return trace._replace(intervals=replace(trace.intervals, repeat_ms=repeat_ms))


def _daily_intervals(hours: _Hours) -> OnlineIntervals:
    """Hours that pass midnight become two intervals."""
    pieces = [(start, end if start < end else _MINUTES_A_DAY) for start, end in hours]
    pieces += [(0, end) for start, end in hours if end < start]
    starts, ends = np.array(pieces).T * 60_000
    return OnlineIntervals(("",), np.zeros_like(starts), starts, ends, DAY_MS)


def _time_of_day(unix_ms: int, zone: tzinfo) -> int:
    try:
        offset = datetime.fromtimestamp(unix_ms / 1000, zone).utcoffset() or timedelta()
    except (ValueError, OverflowError):
        raise InputError("its trace begins after the year 9999; give the trace its unit") from None
    return (unix_ms + offset // timedelta(milliseconds=1)) % DAY_MS
