"""Reads the output of `ping`, from Linux, BusyBox, macOS and Windows."""

import re
import statistics
from pathlib import Path
from typing import NamedTuple

from umbel.errors import InputError
from umbel.files import PINGS, read_text

_HEADING = re.compile(
    r"^ ?(?:PING6?(?:\(.{,200}-->)?|Pinging) (?P<target>[^\s(]++)"
    r"(?:(?:\([^\s()]+ | )?[(\[](?P<address>[\w.:%]+)[)\]])?",
    re.MULTILINE,
)
_COUNT = r"(?<!\d)(\d{1,12})(?!\d)"
_MS = r"\d{1,9}(?:[.,]\d{1,9})?"
_TIME = re.compile(rf"\btime(?P<sign>[=<])(?P<ms>{_MS}) ?ms(?!.{{,80}}DUP!)")
_SEQUENCE = re.compile(rf"seq[= ]{_COUNT}")
_SENT = re.compile(rf"{_COUNT} packets transmitted|Sent = {_COUNT}")
_RECEIVED = re.compile(rf"{_COUNT} (?:packets )?received")
_SUMMARY = re.compile(rf"min/avg/max\S{{,20}} = {_MS}/({_MS})/{_MS}(?:/({_MS}))? ms")
_WINDOWS_LOST = re.compile(r"Request timed out|unreachable|General failure")


class Ping(NamedTuple):
    """One run of `ping`."""

    target: str
    address: str | None
    rtt_ms: float | None
    """None if nothing came back."""
    jitter_ms: float
    loss: float


def read_pings(file: Path) -> list[Ping]:
    """Read each run in a file. One that was cut off before its summary will do."""
    text = re.sub(r"[^\S\n]+", " ", read_text(file, PINGS))
    headings = list(_HEADING.finditer(text))
    if not headings:
        raise InputError(
            f'{file} has no line that begins with "PING"; give it the whole output, '
            "in English, as from `LC_ALL=C ping -c 20 HOST > FILE`"
        )
    ends = [heading.start() for heading in headings[1:]] + [len(text)]
    return [_ping(h, text[h.end() : end], file) for h, end in zip(headings, ends, strict=True)]


def _ping(heading: re.Match[str], output: str, file: Path) -> Ping:
    # Windows says only "time<1ms" for a fast link.
    times = [_number(m["ms"]) / (2 if m["sign"] == "<" else 1) for m in _TIME.finditer(output)]
    received = int(match[1]) if (match := _RECEIVED.search(output)) else len(times)
    if match := _SENT.search(output):
        sent = int(match[1] or match[2])
    elif numbers := [int(number) for number in _SEQUENCE.findall(output)]:
        sent = max(numbers) + (min(numbers) == 0)
    else:
        sent = len(times) + len(_WINDOWS_LOST.findall(output))
    rtt_ms = statistics.fmean(times) if times else None
    jitter_ms = statistics.pstdev(times) if times else 0.0
    if summary := _SUMMARY.search(output):  # it has more digits, and `ping -q` prints no more
        rtt_ms, jitter_ms = _number(summary[1]), _number(summary[2]) if summary[2] else jitter_ms
    if not sent or (received and rtt_ms is None):
        raise InputError(f"{file}: the ping of {heading['target']} has no results; run it again")
    loss = max(0.0, 1 - received / sent)
    return Ping(heading["target"], heading["address"], rtt_ms, jitter_ms, loss)


def _number(text: str) -> float:
    return float(text.replace(",", "."))
