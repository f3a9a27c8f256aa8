"""Reads and validates the lines of a run's logs. Keys that a later release adds are ignored."""

import codecs
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from umbel.errors import InputError
from umbel.runs.jsonl import split_lines
from umbel.units import format_count

Count = Annotated[int, Field(ge=0, lt=2**53)]
Amount = Annotated[float, Field(ge=0, le=1e18)]
_Line = TypeVar("_Line")
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list whose validation stops at the first wrong item, as millions of errors would fill memory.
"""

MAX_DAMAGED_LINES = 100_000


class RoundWaits(BaseModel, frozen=True):
    """What a round's training waited for, and the flags that its app would accept."""

    training_seconds: Amount = 0
    reply_seconds: Amount = 0
    link_share: Amount = 0
    buffer: Count | None = None
    can_compress: bool = False


class RoundLine(BaseModel):
    """A finished round."""

    round: Count
    clients: Items[Count]
    failed: Count = 0
    participants: Items[Count]
    late: Items[Count] = []
    wall_seconds: Amount
    simulated_seconds: Amount | None = None
    metrics: dict[str, dict[str, Any]] = {}
    initial_metrics: dict[str, Any] = {}
    download_bytes: Count | None = None
    upload_bytes: Count | None = None
    aggregator: str | None = None
    straggler: Count | None = None
    straggler_seconds: Amount | None = None
    waits: RoundWaits = RoundWaits()
    staleness: Items[Count] | None = None
    evaluated_round: Count | None = None
    is_evaluating: bool = False
    at: Amount | None = None

    def model_post_init(self, context: object) -> None:
        """Refuse a buffered round that does not give each participant's staleness."""
        if self.staleness is not None and len(self.staleness) != len(self.participants):
            raise ValueError("the staleness does not match the participants")


class FailureLine(BaseModel):
    """A call that went wrong."""

    round: Count
    client: Count
    message_type: str
    cause: str
    reason: str
    traceback: str | None = None
    retried: bool = False


class NoticeLine(BaseModel):
    """A note or a warning that the user was shown."""

    round: Count
    text: str
    is_warning: bool = True


class LatencyLine(BaseModel):
    """The round trips between some nodes."""

    round: Count
    nodes: Items[Count]
    latency_ms: Items[Items[Amount | None]]
    mean_latency_ms: Items[Amount | None]

    def model_post_init(self, context: object) -> None:
        """Refuse a table that is not square."""
        sizes = {len(self.latency_ms), len(self.mean_latency_ms), *map(len, self.latency_ms)}
        if sizes != {len(self.nodes)}:
            raise ValueError("the table does not match its nodes")


class TermLine(BaseModel):
    """A node of a cluster has taken the aggregator's role."""

    node: str
    reason: str
    at: Amount


class EndLine(BaseModel):
    """The end of a run. That of a cluster's run has no status."""

    status: str | None = None
    error: str | None = None
    ruin: str | None = None
    weights_sha256: str | None = None


_EVENTS: dict[str, type[BaseModel]] = {
    "round": RoundLine,
    "failure": FailureLine,
    "notice": NoticeLine,
    "latency": LatencyLine,
    "term": TermLine,
    "end": EndLine,
}


class LoggedEvents:
    """The events that `events.jsonl` holds so far, in the order of the file."""

    def __init__(self, file: Path, remarks: list[str]) -> None:
        self.lines = [line for line in read_lines(file, _event, remarks) if line]

    def of(self, kind: type[_Line]) -> list[_Line]:
        """Return the events of one kind."""
        return [line for line in self.lines if isinstance(line, kind)]

    def rounds(self) -> list[RoundLine]:
        """Return the rounds in order. Of a round that was run again, the last record counts."""
        latest = {line.round: line for line in self.of(RoundLine)}
        return [latest[number] for number in sorted(latest)]


def read_lines(file: Path, parse: Callable[[bytes], _Line], remarks: list[str]) -> Iterator[_Line]:
    """Yield the lines that can be parsed, and add a remark about damaged ones to `remarks`.

    A power cut can leave damaged lines. A last line without a line break is still being written, so
    it gets no remark.
    """
    good, bad, first_problem = 0, 0, ""
    for number, _, line in split_lines(file):
        try:
            yield parse(line.removeprefix(codecs.BOM_UTF8))
            good += 1
        except (ValueError, RecursionError) as error:
            if not line.endswith((b"\n", b"\r")):
                break  # reading on would take the rest of this line for a new one
            bad += 1
            first_problem = first_problem or f"line {number}: {problem_in(error)}"
            if bad > MAX_DAMAGED_LINES:
                break
    if bad > MAX_DAMAGED_LINES or (bad and not good):
        raise InputError(f"{file}, {first_problem}; it must hold a JSON object a line, in UTF-8")
    if bad:
        remarks.append(
            f"{format_count(bad, 'damaged line')} of {file.name} had to be left out "
            f"({first_problem})."
        )


def problem_in(error: Exception) -> str:
    """Describe in a few words what is wrong with a record."""
    if not isinstance(error, ValidationError) or error.errors()[0]["type"] == "json_invalid":
        return "this is not JSON"
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    problem = first["msg"][0].lower() + first["msg"][1:]
    return f'"{place}": {problem}' if place else problem


class _EventName(BaseModel):
    event: str


def _event(line: bytes) -> BaseModel | None:
    fields = json.loads(line.decode())  # pydantic's parser refuses a lone surrogate in an error
    kind = _EVENTS.get(_EventName.model_validate(fields).event)
    return kind.model_validate(fields) if kind else None
