"""Who took part, who never did, and whom the rounds waited for."""

from collections.abc import Iterator

import numpy as np

from umbel.report.charts import AMBER, RED, Bars, stacked, time_unit
from umbel.report.parts import Drawing, Finding, Paragraph, Part, Section
from umbel.report.runs.census import Census
from umbel.report.runs.run import SIMULATED, Run
from umbel.report.runs.words import FEW, few_clients, listed, percent
from umbel.units import format_count, format_some

_NOTABLE_SHARE = 0.2
_MAX_NAMED = 40
_MAX_BARS = 200


def straggler_findings(run: Run, census: Census) -> Iterator[Finding]:
    """The few clients whose answers ended the most round time, if they stand out."""
    total, waited = sum(_round_seconds(run)), census.waited_seconds
    few = min(FEW, max(1, np.count_nonzero(census.asked) // 4))
    slowest = [index for index in np.argsort(-waited, kind="stable")[:few] if waited[index]]
    if total and slowest and (share := min(waited[slowest].sum() / total, 1)) >= _NOTABLE_SHARE:
        names = listed([run.name(client) for client in census.clients[slowest].tolist()])
        count = few_clients(len(slowest))
        yield Finding(
            f"{count} took {percent(share)} of the round time: training waited for {names} in "
            f"{census.rounds_waited[slowest].sum():,} of {format_count(len(run.rounds), 'round')}."
        )


def findings(run: Run, census: Census) -> Iterator[Finding]:
    """How many never took part and why, and how many updates came late."""
    if not run.rounds:
        return
    never, unheard = absent(run, census), int(np.count_nonzero(census.asked[census.used == 0]))
    everyone = format_count(run.clients, "client")
    is_whole = len(run.rounds) >= run.rounds[-1].round
    scope = " in the rounds that this folder has" * (not is_whole)
    if not never:
        least, most = census.used.min(), census.used.max()
        each = format_count(most, "round") if least == most else f"{least:,} to {most:,} rounds"
        yield Finding(f"Every client took part, in {each}{' or more' * (not is_whole)}.")
    else:
        why = "none of them was asked to train"
        if unheard:
            why = (
                f"{unheard:,} {'was' if unheard == 1 else 'were'} asked, but always late or failing"
            )
            why += ", and the rest were never asked" * (never > unheard)
        yield Finding(f"{never:,} of {everyone} never took part{scope}: {why}.", bool(unheard))
    if late := int(census.late.sum()):
        asked = max(int(census.asked.sum()), late)
        yield Finding(
            f"{late:,} of {format_count(asked, 'update')} ({percent(late / asked)}) came too late "
            "to be used."
        )


def absent(run: Run, census: Census) -> int:
    """How many clients have never had a reply used."""
    return max(run.clients - int(np.count_nonzero(census.used)), 0)


def section(run: Run, census: Census) -> Section:
    """By round, by client, and the names of those who never did."""
    if not run.rounds:
        return Section("Who took part", [Paragraph("No round has ended.")])
    parts: list[Part] = [_by_round(run), _by_client(run, census), *_lengths(run)]
    unheard = census.clients[(census.asked > 0) & (census.used == 0)].tolist()
    if unheard:
        names = [run.name(client) for client in unheard]
        parts.append(Paragraph(f"Asked, but always late or failing: {listed(names, _MAX_NAMED)}."))
    if unasked := _unasked(run, census):
        parts.append(Paragraph(f"Never asked to train: {unasked}."))
    return Section("Who took part", parts)


def _round_seconds(run: Run) -> list[float]:
    if run.clock == SIMULATED:
        return [line.simulated_seconds or 0 for line in run.rounds]
    return [line.wall_seconds for line in run.rounds]


def _layers(used: list[int], late: list[int], asked: list[int]) -> list[Bars]:
    failed = [max(a - u - n, 0) for a, u, n in zip(asked, used, late, strict=True)]
    others = [Bars("late", late, AMBER), Bars("failed", failed, RED)]
    return [Bars("took part", used), *(layer for layer in others if any(layer.heights))]


def _by_round(run: Run) -> Drawing:
    late, asked = [len(r.late) for r in run.rounds], [len(r.clients) for r in run.rounds]
    layers = _layers([len(clients) for clients in run.used], late, asked)
    return stacked("In each round", ("Round", "Clients"), [r.round for r in run.rounds], layers)


def _by_client(run: Run, census: Census) -> Drawing:
    if run.clients <= _MAX_BARS:
        layers = _layers(census.used.tolist(), census.late.tolist(), census.asked.tolist())
        return stacked("Each client", ("Partition id", "Rounds"), census.clients.tolist(), layers)
    counts = np.bincount(census.used, minlength=1)
    counts[0] = absent(run, census)
    labels, layer = ("Rounds taken part in", "Clients"), Bars("clients", counts.tolist())
    return stacked("How often clients took part", labels, list(range(len(counts))), [layer])


def _lengths(run: Run) -> Iterator[Drawing]:
    numbers, lengths = [line.round for line in run.rounds], _round_seconds(run)
    unit, seconds = time_unit(max(lengths))
    labels = ("Round", f"{run.clock}, {unit}")
    yield stacked(
        "Length of each round", labels, numbers, [Bars("", [s / seconds for s in lengths])]
    )
    if any(line.download_bytes for line in run.rounds):
        layers = [
            Bars("sent to clients", [line.download_bytes or 0 for line in run.rounds]),
            Bars("received", [line.upload_bytes or 0 for line in run.rounds], AMBER),
        ]
        yield stacked("Traffic in each round", ("Round", "Bytes"), numbers, layers)


def _unasked(run: Run, census: Census) -> str:
    """As spans of neighbours, since they may be millions."""
    asked = census.clients[(census.asked > 0) & (census.clients < run.clients)]
    fences = np.concatenate([[-1], asked, [run.clients]])
    gaps = np.flatnonzero(np.diff(fences) > 1)
    spans = [(int(fences[gap]) + 1, int(fences[gap + 1]) - 1) for gap in gaps[:_MAX_NAMED]]
    names = [
        run.name(first)
        if first == last
        else f"{run.name(first)}{', ' if last == first + 1 else ' to '}{run.name(last)}"
        for first, last in spans
    ]
    more = run.clients - len(asked) - sum(last - first + 1 for first, last in spans)
    return format_some(names, _MAX_NAMED) + f" and {more:,} more" * bool(more)
