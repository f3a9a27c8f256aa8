"""Says in sentences which setting was best, but only if the spread over seeds allows it."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from umbel.runs.target import Target
from umbel.simulation.sweeps.folder import describe_value
from umbel.simulation.sweeps.results import SettingSummary, Spread, SweepRun
from umbel.simulation.sweeps.summary import (
    are_apart,
    by_setting,
    direction_of,
    ranked_names,
    summarise,
)
from umbel.simulation.sweeps.table import format_duration, format_rounds, format_spread, shortened
from umbel.units import format_count, format_some

_MAX_NAMED = 3
_Figures = list[tuple[SettingSummary, Spread]]


def label_of(settings: Mapping[str, object]) -> str:
    """A setting's name, such as `lr=0.1 select=utility`."""
    pairs = (f"{shortened(k)}={shortened(describe_value(v))}" for k, v in settings.items())
    return " ".join(pairs) or "the one setting"


def run_label(settings: Mapping[str, object], seed: int) -> str:
    """A run's name, such as `lr=0.1 seed 2`."""
    return f"{label_of(settings)} seed {seed}" if settings else f"seed {seed}"


def findings_on(
    runs: Sequence[SweepRun], target: Target | None, *, stops_at_target: bool
) -> Iterator[tuple[str, bool]]:
    """Yield each finding, and whether it is a warning.

    Runs that stop at a target all end near it, so their last values are not compared.
    """
    groups = by_setting(runs)
    summaries = [summarise(group) for group in groups]
    if target:
        yield from ((text, False) for text in _on_target(summaries, target))
    if not (target and stops_at_target and any(each.rounds_to_target for each in summaries)):
        yield from ((text, False) for text in _on_last_value(summaries))
    for state in ("diverged", "failed", "unfinished"):
        if count := sum(run.state == state for run in runs):
            places = [
                f"{number} of {len(group)} with {label_of(summary.settings)}"
                for group, summary in zip(groups, summaries, strict=True)
                if (number := sum(run.state == state for run in group))
            ]
            verb = "did not finish" if state == "unfinished" else state
            where = f": {format_some(places, _MAX_NAMED)}" if len(groups) > 1 else ""
            yield f"{format_count(count, 'run')} {verb}{where}. No mean includes them.", True
    if any(_ignores_seed(group) for group in groups):
        text = "Different seeds gave the same weights, so the spread says nothing of chance."
        yield f"{text} The app may set a seed of its own.", True


def _ignores_seed(runs: Sequence[SweepRun]) -> bool:
    hashes = [run.weights_sha256 for run in runs if run.weights_sha256]
    return len(hashes) > 1 and len(set(hashes)) == 1


def _on_last_value(summaries: Sequence[SettingSummary]) -> Iterator[str]:
    for name in ranked_names(each.metrics for each in summaries)[:1]:
        sign, title = direction_of(name), shortened(name.replace(".", " ", 1))
        figures = [(each, each.metrics[name]) for each in summaries if name in each.metrics]
        if len(summaries) == 1:
            spread = figures[0][1]
            seeds = format_count(spread.count, "seed")
            yield f"The last {title} is {format_spread(spread)}, over {seeds}."
        else:
            lead = f"the {'best' if sign else 'highest'} last {title}"
            yield from _ranking(figures, sign or 1, lead, f"has a last {title}", format_spread)


def _on_target(summaries: Sequence[SettingSummary], target: Target) -> Iterator[str]:
    reaching = [each for each in summaries if each.rounds_to_target]
    goal = shortened(str(target))
    if not reaching:
        yield f"No run reached {goal}."
        return
    is_timed = all(each.seconds_to_target for each in reaching)
    write = format_duration if is_timed else format_rounds
    figures = [
        (each, spread)
        for each in reaching
        if (spread := each.seconds_to_target if is_timed else each.rounds_to_target)
    ]
    if len(summaries) == 1:
        summary, spread = figures[0]
        yield f"{spread.count} of {summary.runs} runs reached {goal}, after {write(spread)}."
        return
    cost = "shortest simulated time" if is_timed else "fewest rounds"
    yield from _ranking(figures, -1, f"the {cost} to {goal}", f"reached {goal}", write)
    counts = ((s, s.rounds_to_target.count if s.rounds_to_target else 0) for s in summaries)
    short = [
        f"{s.done - n} of {s.runs} with {label_of(s.settings)}" for s, n in counts if n < s.done
    ]
    if short:
        yield f"Some runs ended short of the target: {format_some(short, _MAX_NAMED)}."


def _ranking(
    figures: _Figures, sign: int, lead: str, alone: str, write: Callable[[Spread], str]
) -> Iterator[str]:
    """Name the leader. A mean of only those runs that went well flatters, and cannot win."""
    figures = sorted(figures, key=lambda pair: -sign * pair[1].mean)
    whole = [pair for pair in figures if pair[1].count == pair[0].runs]

    def name(pair: tuple[SettingSummary, Spread]) -> str:
        summary, spread = pair
        part = f", from {spread.count} of {summary.runs} runs" * (spread.count < summary.runs)
        return f"{label_of(summary.settings)} ({write(spread)}{part})"

    if not whole:
        yield f"No setting can be said to have {lead}, since none has a figure from all its runs."
        return
    leader, best = whole[0], whole[0][1]
    others = [pair for pair in figures if pair is not leader]
    close = [
        pair
        for pair in others
        if sign * pair[1].mean >= sign * best.mean or not are_apart(best, pair[1])
    ]
    if not others:
        yield f"Only {name(leader)} {alone}."
    elif not close:
        yield f"{name(leader)} has {lead}, clear of the spread. Next is {name(others[0])}."
    elif best.count == 1:
        yield (
            f"With one seed, the spread is not known, so no setting can be said to have {lead}: "
            f"{name(leader)} and {name(close[0])} may differ by chance. Run more seeds."
        )
    else:
        rivals = format_some([name(pair) for pair in close], _MAX_NAMED)
        yield f"No setting clearly has {lead}: the seeds do not tell {name(leader)} from {rivals}."
