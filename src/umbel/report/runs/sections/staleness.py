"""The section on buffering: how stale the updates were, and which devices they came from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.report.charts import Bars, Chart, Series, stacked_bars
from umbel.report.parts import Column, Drawing, Finding, Listing, Paragraph, Part, Section
from umbel.report.runs.run import RunData
from umbel.report.runs.wording import percent
from umbel.selection.stragglers import staleness_discount
from umbel.units import format_count

_BIASED_SHARE = 0.75


class UpdateShares(NamedTuple):
    """The updates of a buffered run. The arrays by client begin with the least stale one."""

    staleness: NDArray[np.int64]
    """Of each update."""
    clients: NDArray[np.int64]
    counts: NDArray[np.int64]
    mean_staleness: Floats
    shares: Floats
    discounted_shares: Floats
    """The shares if each update counts by its discount."""


def update_shares(run: RunData) -> UpdateShares | None:
    """Sum the updates by client. None unless the run is buffered, and has used any."""
    pairs = [
        pair
        for line in run.rounds
        if line.staleness
        for pair in zip(line.participants, line.staleness, strict=True)
    ]
    if not pairs:
        return None
    senders, staleness = np.array(pairs, np.int64).T
    clients, owner, counts = np.unique(senders, return_inverse=True, return_counts=True)
    means = np.bincount(owner, staleness) / counts
    weights = np.bincount(owner, [staleness_discount(rounds) for rounds in staleness.tolist()])
    order = np.argsort(means, kind="stable")
    counts, weights = counts[order], weights[order]
    shares = counts / counts.sum(), weights / weights.sum()
    return UpdateShares(staleness, clients[order], counts, means[order], *shares)


def findings(updates: UpdateShares | None) -> Iterator[Finding]:
    """Say how stale the updates were, and how much of the training the fast clients have done."""
    if updates is None:
        return
    if not (stalest := int(updates.staleness.max())):
        yield Finding("No update was stale.")
        return
    yield Finding(
        f"Updates were {updates.staleness.mean():,.1f} rounds stale on average, and "
        f"{format_count(stalest, 'round')} at most."
    )
    if half := len(updates.clients) // 2:
        discounted = float(updates.discounted_shares[:half].sum())
        is_biased = discounted >= _BIASED_SHARE
        yield Finding(
            f"Of the {len(updates.clients):,} clients that took part, the fastest {half:,} gave "
            f"{percent(updates.shares[:half].sum())} of the updates, or {percent(discounted)} "
            "after the discount for staleness."
            + (" The model may favour their data." if is_biased else ""),
            is_warning=is_biased,
        )


def sections(run: RunData, updates: UpdateShares | None) -> list[Section]:
    """The section, if the run is buffered."""
    if updates is None:
        return []
    values, counts = np.unique(updates.staleness, return_counts=True)
    labels, layer = ("Staleness, in rounds", "Updates"), Bars("", counts.tolist())
    histogram = stacked_bars("How stale the updates were", labels, values.tolist(), [layer])
    parts: list[Part] = [histogram, _by_round(run), _by_speed(updates), _listing(run, updates)]
    if lag := max(line.round - (line.evaluated_round or line.round) for line in run.rounds):
        parts.append(
            Paragraph(
                "The clients' evaluations stand in the rounds in which they ended, up to "
                f"{format_count(lag, 'round')} after that of the model which they evaluated."
            )
        )
    return [Section("Buffering", parts)]


def _by_round(run: RunData) -> Drawing:
    rounds = {line.round: line.staleness for line in run.rounds if line.staleness}
    lines = [
        Series("mean", list(rounds), [sum(each) / len(each) for each in rounds.values()]),
        Series("highest", list(rounds), [max(each) for each in rounds.values()]),
    ]
    chart = Chart(title="Staleness in each round", x_label="Round", y_label="Rounds", lines=lines)
    return chart.drawing(is_narrow=True)


def _by_speed(updates: UpdateShares) -> Drawing:
    count = len(updates.clients)
    x = list(range(count + 1))

    def cumulative(shares: Floats) -> list[float]:
        return [0.0, *(100 * shares.cumsum()).round(2).tolist()]

    chart = Chart(
        title="Share of the updates from the fastest clients",
        x_label="Clients that took part, fastest first",
        y_label="Share so far, %",
        lines=[
            Series("updates", x, cumulative(updates.shares)),
            Series("after the discount", x, cumulative(updates.discounted_shares)),
            Series("equal shares", [0, count], [0, 100], is_dashed=True),
        ],
        caption="A client counts as faster if its updates were less stale. The further a line "
        "rises above the diagonal, the more the model owes to the fast clients.",
    )
    drawing = chart.drawing()
    return replace(drawing, layout=drawing.layout | {"height": 340})


def _listing(run: RunData, updates: UpdateShares) -> Listing:
    clients = updates.clients.tolist()
    return Listing(
        title="Each client's share of the updates",
        columns=[
            Column("Client", "text", [run.name(client) for client in clients]),
            Column("Updates", "count", updates.counts.tolist()),
            Column("Share, %", "id", (100 * updates.shares).round(2).tolist()),
            Column(
                "After the discount, %", "id", (100 * updates.discounted_shares).round(2).tolist()
            ),
            Column("Mean staleness", "id", updates.mean_staleness.round(1).tolist()),
        ],
        caption="The shares leave out the strategy's own weights, such as the number of examples.",
        sorted_by=1,
    )
