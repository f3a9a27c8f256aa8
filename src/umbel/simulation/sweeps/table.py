"""The table of a sweep's settings, as text that the terminal, the page and a paper all show."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from umbel.simulation.sweeps.folder import describe_value
from umbel.simulation.sweeps.results import SettingSummary, Spread
from umbel.simulation.sweeps.summary import ranked_names
from umbel.units import format_bytes

PLUS_MINUS = "\N{PLUS-MINUS SIGN}"
CAPTION = f"Mean {PLUS_MINUS} standard deviation over the seeds whose runs are done."

_NONE = "\N{EN DASH}"
_MAX_CHARACTERS = 60


class SummaryTable(NamedTuple):
    """A row for each setting. The first `keys` columns hold its values."""

    headings: list[str]
    rows: list[list[str]]
    keys: int


def summary_table(
    summaries: Sequence[SettingSummary], max_metrics: int, *, has_target: bool = False
) -> SummaryTable:
    """Lay out the last values of the leading metrics, and what it took to reach the target."""
    keys = list(dict.fromkeys(key for each in summaries for key in each.settings))
    values = [[describe_value(s.settings.get(key)) for key in keys] for s in summaries]
    columns = [("Seeds", [_seeds(each) for each in summaries])]
    for name in ranked_names(each.metrics for each in summaries)[:max_metrics]:
        cells = [_metric(each, each.metrics.get(name)) for each in summaries]
        columns.append((name.replace(".", " ", 1), cells))
    if has_target:
        counts = [s.rounds_to_target.count if s.rounds_to_target else 0 for s in summaries]
        cells = [f"{n} of {s.runs}" for n, s in zip(counts, summaries, strict=True)]
        columns.append(("Reached", cells))
        costs = [
            ("Rounds to target", "rounds_to_target", _rounds),
            ("Time to target", "seconds_to_target", format_duration),
            ("Data to target", "bytes_to_target", _bytes),
        ]
    else:
        costs = [("Simulated time", "simulated_seconds", format_duration)]
    for heading, field, write in costs:
        if any(spreads := [getattr(each, field) for each in summaries]):
            columns.append((heading, [write(spread) if spread else _NONE for spread in spreads]))
    return SummaryTable(
        [shortened(text) for text in (*keys, *(heading for heading, _ in columns))],
        [[*map(shortened, own), *(c[n] for _, c in columns)] for n, own in enumerate(values)],
        len(keys),
    )


def shortened(text: str) -> str:
    """A user's text on one short line. Its middle goes, since paths differ at their end."""
    line, half = " ".join(text.split()), _MAX_CHARACTERS // 2
    is_short = len(line) <= _MAX_CHARACTERS
    return line if is_short else f"{line[:half]}\N{HORIZONTAL ELLIPSIS}{line[-half:]}"


def format_spread(spread: Spread, unit: float = 1.0, digits: int = 4) -> str:
    """Write `0.8512 ± 0.0031`. The mean has `digits` digits, or more to show a small spread."""
    mean, deviation = spread.mean / unit, (spread.deviation or 0) / unit
    size = max(abs(mean), deviation)
    if size and not 1e-4 <= size < 1e7:
        texts = [f"{mean:.{digits - 1}e}", f"{deviation:.1e}"]
    else:
        decimals = digits - 1 - math.floor(math.log10(size or 1))
        if deviation:
            decimals = min(max(decimals, -math.floor(math.log10(deviation))), decimals + 2)
        texts = [f"{value:.{max(0, decimals)}f}" for value in (mean, deviation)]
    return texts[0] if spread.deviation is None else f" {PLUS_MINUS} ".join(texts)


def format_duration(spread: Spread) -> str:
    """Write `12.3 ± 0.4 s`. Up to ten hours it is in seconds, so that rows compare at a glance."""
    name, unit = ("h", 3600.0) if spread.mean >= 36_000 else ("s", 1.0)
    return f"{format_spread(spread, unit, 3)} {name}"


def format_rounds(spread: Spread) -> str:
    """Write `12.3 ± 0.6 rounds`."""
    return f"{_rounds(spread)} round{'' if _rounds(spread) == '1' else 's'}"


def _rounds(spread: Spread) -> str:
    if spread.deviation is None:
        return f"{spread.mean:.0f}"
    return f"{spread.mean:.1f} {PLUS_MINUS} {spread.deviation:.1f}"


def _bytes(spread: Spread) -> str:
    name = format_bytes(spread.mean).split()[-1]
    return f"{format_spread(spread, 1000.0 ** 'BkMGT'.index(name[0]), 3)} {name}"


def _seeds(summary: SettingSummary) -> str:
    unfinished = summary.runs - summary.done - summary.diverged - summary.failed
    others = {"diverged": summary.diverged, "failed": summary.failed, "unfinished": unfinished}
    notes = ", ".join(f"{count} {state}" for state, count in others.items() if count)
    return f"{summary.done} ({notes})" if notes else str(summary.done)


def _metric(summary: SettingSummary, spread: Spread | None) -> str:
    if not spread:
        return _NONE
    part = f" ({spread.count} of {summary.done})" if spread.count < summary.done else ""
    return format_spread(spread) + part
