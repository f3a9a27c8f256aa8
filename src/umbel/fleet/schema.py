"""The keys that each section of a fleet file may have, and how their values are parsed.

docs/fleet.md describes them. A field is named as in `Fleet` or `DeviceKind`, which hold the
defaults, and its alias is the key in the file.
"""

import math
import sys
from datetime import datetime
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from umbel.errors import InputError
from umbel.fleet.availability import parse_start
from umbel.fleet.devices import DeviceKind, snr_both_ways
from umbel.fleet.matrix import LatencyMatrix
from umbel.fleet.matrix_cells import UNITS
from umbel.units import parse_choice, parse_seconds, parse_share, whole_number
from umbel.validation import (
    Bytes,
    Decibels,
    InputModel,
    Proportion,
    Rate,
    Seconds,
    SecondsOrZero,
    Text,
    parsed_by,
)

MAX_NODES = 10_000_000


def _parse_float(value: Any, name: str, minimum: float = 0, maximum: float = math.inf) -> float:
    if type(value) in (int, float) and minimum <= value <= min(maximum, sys.float_info.max):
        return float(value)
    if maximum < math.inf:
        raise InputError(f"{name} is {value!r}; give a number from 0 to {maximum:g}")
    raise InputError(
        f"{name} is {value!r}; give a number {'above zero' if minimum else 'from 0 up'}"
    )


def _parse_sections(value: object, name: str, heading: str) -> list[dict[str, Any]]:
    """The tables under `[[heading]]`, or the single one under `[heading]`."""
    tables: list[Any] = value if isinstance(value, list) else [value]
    if all(isinstance(table, dict) for table in tables):
        return tables
    raise InputError(f"{name} is {value!r}; it must be a section, as in [[{heading}]]")


def _parse_latency_steps(value: object, name: str) -> tuple[tuple[float, float], ...]:
    """Read one round trip, or a table from start times to round trips."""
    steps = {}
    for at, rtt in value.items() if isinstance(value, dict) else [(0, value)]:
        start = parse_seconds(at, f"a time in {name}", allow_zero=True)
        steps[start] = parse_seconds(rtt, name, allow_zero=True)
    if 0 not in steps:
        raise InputError(f'{name} does not begin at "0s"; say what it is from the start')
    return tuple(sorted(steps.items()))


def _parse_availability(value: object, name: str) -> float | dict[str, Any]:
    """A share, or a table that is read as an `AvailabilitySection` later."""
    if isinstance(value, dict):
        return value
    try:
        return parse_share(value, name)
    except InputError as error:
        tables = '{ daily = "22:00-07:00" } or { trace = "online.csv" }'
        raise InputError(f"{error}, or a table: {tables}") from None


def _parse_traits(value: object, name: str) -> dict[str, object]:
    if isinstance(value, dict) and all(isinstance(v, int | float | str) for v in value.values()):
        return value
    raise InputError(f"{name} must be a table of numbers and texts, such as {{ battery = 0.8 }}")


def _parse_inline_matrix(rows: object, name: str) -> LatencyMatrix:
    """Read rows of milliseconds. TOML has no null, so a missing one is 0, nan, "" or "-"."""
    if not isinstance(rows, list) or len(rows) < 2:
        raise InputError(f"{name} must have a row for each node, as in [[0, 40], [45, 0]]")
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, list) or len(row) != len(rows):
            raise InputError(f"row {number} of {name} must have {len(rows)} values, one a node")
    cell_name = f"a value in {name}"

    def parse_cell(cell: object) -> float:
        is_missing = cell in ("-", "") or cell != cell
        return 0 if is_missing else _parse_float(cell, cell_name)

    ms = np.array([list(map(parse_cell, row)) for row in rows])
    if not ms[~np.eye(len(ms), dtype=bool)].any():
        raise InputError(f"{name} has no measurement between two nodes")
    return LatencyMatrix(None, np.where(ms == 0, np.nan, ms / 1000))


_Spread = Annotated[float, parsed_by(_parse_float, maximum=5)]
_LatencySteps = Annotated[tuple[tuple[float, float], ...], parsed_by(_parse_latency_steps)]
_Sections = list[dict[str, Any]]


class FleetDocument(InputModel):
    """The top level of a fleet file.

    The reader validates the sections one at a time, so that an error can name its device, and so
    that a million sections are never in memory as models at once.
    """

    format: Annotated[int, parsed_by(whole_number)] | None = None
    seed: Annotated[int, parsed_by(whole_number, minimum=0)] | None = None
    aggregator: Text | None = None
    start: Annotated[datetime, parsed_by(parse_start)] | None = None
    availability_seconds: Seconds | None = Field(None, alias="availability_period")
    server_uplink_bps: Rate | None = Field(None, alias="server_uplink")
    server_downlink_bps: Rate | None = Field(None, alias="server_downlink")
    server_seconds: SecondsOrZero | None = Field(None, alias="server_time")
    commit_seconds: SecondsOrZero | None = Field(None, alias="commit_time")
    server_warmup_seconds: SecondsOrZero | None = Field(None, alias="server_warmup")
    device: Annotated[_Sections, parsed_by(_parse_sections, heading="device")] = Field([])
    latency: Annotated[_Sections, parsed_by(_parse_sections, heading="latency")] = Field([])
    link: Annotated[_Sections, parsed_by(_parse_sections, heading="link")] = Field([])

    def fleet_fields(self) -> dict[str, Any]:
        """The given values that go into a `Fleet` as they are."""
        others = {"format", "start", "aggregator", "device", "latency", "link"}
        return {name: value for name, value in self.given_fields().items() if name not in others}


class DeviceSection(InputModel):
    """One `[[device]]`."""

    name: Text
    count: Annotated[int, parsed_by(whole_number, maximum=MAX_NODES)] | None = None
    example_seconds: SecondsOrZero | None = Field(None, alias="compute")
    evaluation_seconds: SecondsOrZero | None = Field(None, alias="evaluate")
    overhead_seconds: SecondsOrZero | None = Field(None, alias="overhead")
    warmup_seconds: SecondsOrZero | None = Field(None, alias="warmup")
    speed: Annotated[float, parsed_by(_parse_float, minimum=1e-9)] | None = None
    compute_spread: _Spread | None = None
    ram_bytes: Bytes | None = Field(None, alias="ram")
    flash_bytes: Bytes | None = Field(None, alias="flash")
    uplink_bps: Rate | None = Field(None, alias="uplink")
    downlink_bps: Rate | None = Field(None, alias="downlink")
    link_spread: _Spread | None = None
    snr: Decibels | None = None
    snr_up_db: Decibels | None = Field(None, alias="snr_up")
    snr_down_db: Decibels | None = Field(None, alias="snr_down")
    latency_steps: _LatencySteps | None = Field(None, alias="latency")
    latency_spread: _Spread | None = None
    jitter_seconds: SecondsOrZero | None = Field(None, alias="jitter")
    loss: Proportion | None = None
    availability: Annotated[float | dict[str, Any], parsed_by(_parse_availability)] | None = None
    dropout: Proportion | None = None
    traits: Annotated[dict[str, object], parsed_by(_parse_traits)] | None = None

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.example_seconds is not None and self.speed is not None:
            raise ValueError("has both compute and speed; leave out one of them")
        if self.snr is None and (self.snr_up_db is None) != (self.snr_down_db is None):
            raise ValueError("has an SNR one way only; give snr, or snr_up and snr_down")
        return self

    def to_kind(self) -> DeviceKind:
        """The kind of device that this section describes, but for a schedule."""
        fields = snr_both_ways(self.given_fields())
        if isinstance(self.availability, dict):
            del fields["availability"]
        return DeviceKind(is_counted=self.count is not None, **fields)


class LatencySection(InputModel):
    """One `[[latency]]`: a matrix of round trips, in another file or inline."""

    at: SecondsOrZero = 0.0
    file: Text | None = None
    unit: Annotated[str, parsed_by(parse_choice, choices=list(UNITS))] | None = None
    matrix: Annotated[LatencyMatrix, parsed_by(_parse_inline_matrix)] | None = Field(
        None, alias="ms"
    )

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.model_fields_set - {"at"} not in ({"matrix"}, {"file"}, {"file", "unit"}):
            raise ValueError("needs either a file, with its unit, or rows of ms")
        return self


class LinkSection(InputModel):
    """One `[[link]]`: the figures between two named nodes."""

    at: SecondsOrZero = 0.0
    source: Text = Field(alias="from")
    target: Text = Field(alias="to")
    rtt_seconds: Seconds = Field(math.nan, alias="latency")
    jitter_seconds: SecondsOrZero = Field(0.0, alias="jitter")
    loss: Proportion = 0.0

    @model_validator(mode="after")
    def _check_usable(self) -> Self:
        if self.source == self.target:
            raise ValueError(f'goes from "{self.target}" to itself; name two nodes')
        if math.isnan(self.rtt_seconds) and self.loss != 1:
            raise ValueError('has no latency; give one, or loss = "100%" if it is down')
        return self
