"""Reads the output of `ping`, from Linux, BusyBox, macOS and Windows."""

import re
import statistics
from array import array
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from umbel.errors import InputError
from umbel.files import PINGS, read_text
from umbel.memory import refusing_memory_errors

# Spaces are normalised a chunk at a time, since `sub` keeps an object for each replacement.
_CHUNK = re.compile(r".{1,100000}\s*", re.DOTALL)
_ODD_SPACE = re.compile(r"[^\S\n](?:[^\S\n]+|(?<! ))")
_HEADING = re.compile(
    r"^ ?(?:PING6?(?:\(.{,200}-->)?|Pinging) (?P<target>[^\s(]++)"
    r"(?:(?:\([^\s()]+ | )?[(\[](?P<address>[\w.:%]+)[)\]])?",
    re.MULTILINE,
)
_COUNT = r"(?<!\d)(\d{1,12})(?!\d)"
_MS = r"\d{1,9}(?:[.,]\d{1,9})?"
_TIME = re.compile(rf"time(?<!\wtime)(?P<sign>[=<])(?P<ms>{_MS}) ?ms(?!.{{,80}}DUP!)")
_SEQUENCE = re.compile(rf"seq[= ]{_COUNT}")
_TOTALS = re.compile("transmitted|received|Sent = ")
_SENT = re.compile(rf"{_COUNT} packets transmitted|Sent = {_COUNT}")
_RECEIVED = re.compile(rf"{_COUNT} (?:packets )?received")
_SUMMARY = re.compile(rf"min/avg/max\S{{,20}} = {_MS}/({_MS})/{_MS}(?:/({_MS}))? ms")
_WINDOWS_LOST = re.compile(r"Request timed out|unreachable|General failure")


class Ping(NamedTuple):
    """One run of `ping`."""

    target: str
    address: str | None
    rtt_ms: float | None
    """The mean round trip, or None if no reply came."""
    jitter_ms: float
    loss: float


def read_pings(file: Path) -> Iterator[Ping]:
    """Read each run of `ping` in a file. A run need not end in its summary."""
    with refusing_memory_errors(file):
        chunks = _CHUNK.finditer(read_text(file, PINGS))
        text = "".join([_ODD_SPACE.sub(" ", chunk[0]) for chunk in chunks])
        del chunks  # it holds the text as it was read
        yield from _split_runs(text, file)


def _split_runs(text: str, file: Path) -> Iterator[Ping]:
    if not _HEADING.search(text):
        raise InputError(
            f'{file} has no line that begins with "PING"; give it the whole output, '
            "in English, as from `LC_ALL=C ping -c 20 HOST > FILE`"
        )
    for heading, following in pairwise(chain(_HEADING.finditer(text), [None])):
        assert heading is not None
        end = following.start() if following else None
        yield _parse_run(heading, text[heading.end() : end], file)


def _parse_run(heading: re.Match[str], output: str, file: Path) -> Ping:
    # Windows says only "time<1ms" for a fast link.
    replies = _TIME.finditer(output)
    times = array("d", (_number(m["ms"]) / (2 if m["sign"] == "<" else 1) for m in replies))
    # The patterns for the totals are slow, so they are only searched for from the totals' line on.
    start = output.rfind("\n", 0, found.start()) + 1 if (found := _TOTALS.search(output)) else None
    totals = "" if start is None else output[start:]
    received = int(match[1]) if (match := _RECEIVED.search(totals)) else len(times)
    if match := _SENT.search(totals):
        sent = int(match[1] or match[2])
    elif numbers := array("q", (int(found[1]) for found in _SEQUENCE.finditer(output))):
        sent = max(numbers) + (min(numbers) == 0)
    else:
        sent = len(times) + sum(1 for _ in _WINDOWS_LOST.finditer(output))
    rtt_ms = statistics.fmean(times) if times else None
    jitter_ms = statistics.pstdev(times) if times else 0.0
    if summary := _SUMMARY.search(output):  # it is more precise, and all that `ping -q` prints
        rtt_ms, jitter_ms = _number(summary[1]), _number(summary[2]) if summary[2] else jitter_ms
    if not sent or (received and rtt_ms is None):
        raise InputError(f"{file}: the ping of {heading['target']} has no results; run it again")
    loss = max(0.0, 1 - received / sent)
    return Ping(heading["target"], heading["address"], rtt_ms, jitter_ms, loss)


def _number(text: str) -> float:
    return float(text.replace(",", "."))
