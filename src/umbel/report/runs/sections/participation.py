"""The section on participation: who took part, who never did, and whom the rounds waited for."""

from collections.abc import Iterator

import numpy as np

from umbel.report.charts import AMBER, RED, Bars, stacked_bars, time_unit
from umbel.report.parts import Drawing, Finding, Paragraph, Part, Section
from umbel.report.runs.client_statistics import ClientStatistics
from umbel.report.runs.run import SIMULATED, RunData
from umbel.report.runs.wording import MAX_NAMED_CLIENTS, few_clients, join_names, percent
from umbel.units import format_count, format_some

_NOTABLE_SHARE = 0.2
_MAX_NAMED = 40
_MAX_BARS = 200


def straggler_findings(run: RunData, stats: ClientStatistics) -> Iterator[Finding]:
    """Name the few clients that the rounds waited for longest, if their share is notable."""
    total, waited = sum(round_seconds(run)), stats.waited_seconds
    few = min(MAX_NAMED_CLIENTS, max(1, np.count_nonzero(stats.asked) // 4))
    slowest = [index for index in np.argsort(-waited, kind="stable")[:few] if waited[index]]
    if total and slowest and (share := min(waited[slowest].sum() / total, 1)) >= _NOTABLE_SHARE:
        names = join_names([run.name(client) for client in stats.clients[slowest].tolist()])
        count = few_clients(len(slowest))
        yield Finding(
            f"{count} took {percent(share)} of the round time: training waited for {names} in "
            f"{stats.rounds_waited[slowest].sum():,} of {format_count(len(run.rounds), 'round')}."
        )


def findings(run: RunData, stats: ClientStatistics) -> Iterator[Finding]:
    """Say how many clients never took part and why, and how many updates came late."""
    if not run.rounds:
        return
    has_all_rounds = len(run.rounds) >= run.rounds[-1].round
    if absent := count_absent(run, stats):
        in_vain = int(np.count_nonzero(stats.asked[stats.used == 0]))
        scope = "" if has_all_rounds else " in the rounds that this folder has"
        yield Finding(
            f"{absent:,} of {format_count(run.clients, 'client')} never took part{scope}: "
            f"{_why_absent(absent, in_vain)}.",
            is_warning=in_vain > 0,
        )
    else:
        low, high = stats.used.min(), stats.used.max()
        each = format_count(high, "round") if low == high else f"{low:,} to {high:,} rounds"
        yield Finding(f"Every client took part, in {each}{'' if has_all_rounds else ' or more'}.")
    if late := int(stats.late.sum()):
        asked = max(int(stats.asked.sum()), late)
        yield Finding(
            f"{late:,} of {format_count(asked, 'update')} ({percent(late / asked)}) came too late "
            "to be used."
        )


def count_absent(run: RunData, stats: ClientStatistics) -> int:
    """Count the clients of which no reply was ever used."""
    return max(run.clients - int(np.count_nonzero(stats.used)), 0)


def section(run: RunData, stats: ClientStatistics) -> Section:
    """Chart participation by round and by client, and name the clients that never took part."""
    if not run.rounds:
        return Section("Who took part", [Paragraph("No round has ended.")])
    parts: list[Part] = [_by_round(run), _by_client(run, stats), *_lengths(run)]
    never_used = stats.clients[(stats.asked > 0) & (stats.used == 0)].tolist()
    if never_used:
        names = [run.name(client) for client in never_used]
        parts.append(
            Paragraph(f"Asked, but always late or failing: {join_names(names, _MAX_NAMED)}.")
        )
    if unasked := _unasked(run, stats):
        parts.append(Paragraph(f"Never asked to train: {unasked}."))
    return Section("Who took part", parts)


def _why_absent(absent: int, asked_in_vain: int) -> str:
    if not asked_in_vain:
        return "none of them was asked to train"
    verb = "was" if asked_in_vain == 1 else "were"
    why = f"{asked_in_vain:,} {verb} asked, but always late or failing"
    return f"{why}, and the rest were never asked" if absent > asked_in_vain else why


def round_seconds(run: RunData) -> list[float]:
    """The length of each round, on the run's clock."""
    if run.clock == SIMULATED:
        return [line.simulated_seconds or 0 for line in run.rounds]
    return [line.wall_seconds for line in run.rounds]


def _layers(used: list[int], late: list[int], asked: list[int]) -> list[Bars]:
    failed = [max(a - u - n, 0) for a, u, n in zip(asked, used, late, strict=True)]
    others = [Bars("late", late, AMBER), Bars("failed", failed, RED)]
    return [Bars("took part", used), *(layer for layer in others if any(layer.heights))]


def _by_round(run: RunData) -> Drawing:
    used, late = [len(r.participants) for r in run.rounds], [len(r.late) for r in run.rounds]
    # Not all who were asked: an asynchronous loop gets some replies only in later rounds.
    layers = _layers(used, late, [len(r.participants) + r.failed for r in run.rounds])
    return stacked_bars(
        "In each round", ("Round", "Clients"), [r.round for r in run.rounds], layers
    )


def _by_client(run: RunData, stats: ClientStatistics) -> Drawing:
    if run.clients <= _MAX_BARS:
        layers = _layers(stats.used.tolist(), stats.late.tolist(), stats.asked.tolist())
        return stacked_bars(
            "Each client", ("Partition id", "Rounds"), stats.clients.tolist(), layers
        )
    counts = np.bincount(stats.used, minlength=1)
    counts[0] = count_absent(run, stats)
    labels, layer = ("Rounds taken part in", "Clients"), Bars("clients", counts.tolist())
    return stacked_bars("How often clients took part", labels, list(range(len(counts))), [layer])


def _lengths(run: RunData) -> Iterator[Drawing]:
    numbers, lengths = [line.round for line in run.rounds], round_seconds(run)
    unit, seconds = time_unit(max(lengths))
    labels = ("Round", f"{run.clock}, {unit}")
    yield stacked_bars(
        "Length of each round", labels, numbers, [Bars("", [s / seconds for s in lengths])]
    )
    if any(line.download_bytes for line in run.rounds):
        layers = [
            Bars("sent to clients", [line.download_bytes or 0 for line in run.rounds]),
            Bars("received", [line.upload_bytes or 0 for line in run.rounds], AMBER),
        ]
        yield stacked_bars("Traffic in each round", ("Round", "Bytes"), numbers, layers)


def _unasked(run: RunData, stats: ClientStatistics) -> str:
    """Name the clients that were never asked, as ranges because there may be millions."""
    asked = stats.clients[(stats.asked > 0) & (stats.clients < run.clients)]
    boundaries = np.concatenate([[-1], asked, [run.clients]])
    gaps = np.flatnonzero(np.diff(boundaries) > 1)
    spans = [(int(boundaries[gap]) + 1, int(boundaries[gap + 1]) - 1) for gap in gaps[:_MAX_NAMED]]
    names = [
        run.name(first)
        if first == last
        else f"{run.name(first)}{', ' if last == first + 1 else ' to '}{run.name(last)}"
        for first, last in spans
    ]
    more = run.clients - len(asked) - sum(last - first + 1 for first, last in spans)
    return format_some(names, _MAX_NAMED) + (f" and {more:,} more" if more else "")
