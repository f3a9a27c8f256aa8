"""The simulator's main suites. Each runs its engines several times, and yields a table's rows."""

import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.runners import Workload, floor, flower, measure, overhead, umbel
from benchmarks.samples import in_turn, median, spread
from umbel.profiling.machine import usable_cores
from umbel.units import MB

MIXED_BUDGET_BYTES = 2000 * MB
_HOPELESS = 1.5  # a Flower setting that is this many times slower than the other runs only once

Table = Iterator[list[str]]


def speed(name: str, clients: int, per_round: int, data: Path, repeats: int) -> Table:
    """Time Umbel on both backends, Flower with one and two cores per client, and the floor."""
    workload = Workload(name, clients, per_round, data)
    runs = {
        "Flower, num_cpus=1": partial(measure, flower(1), workload),
        "Flower, num_cpus=2": partial(measure, flower(2), workload),
        "Umbel": partial(measure, umbel(), workload),
        "Umbel on Ray": partial(measure, umbel("--backend", "ray"), workload),
        "Floor": partial(floor, workload),
    }
    samples = in_turn(runs, 1)
    trials = {label: samples[label][0].whole for label in runs if label.startswith("Flower")}
    for label, seconds in trials.items():
        if seconds > _HOPELESS * min(trials.values()):
            del runs[label]
    for label, timings in in_turn(runs, repeats - 1).items():
        samples[label] += timings
    whole = {label: median(timings, "whole") for label, timings in samples.items()}
    fastest = min(seconds for label, seconds in whole.items() if label.startswith("Flower"))
    steady = min(median(samples[label], "steady") for label in trials)
    least = median(samples["Floor"], "steady")
    yield [f"`{name}`", "Whole run, s", "Speed-up", "Steady round, s", "Speed-up", "Over the floor"]
    for label, timings in samples.items():
        ratio = [spread(timings, "whole"), f"{fastest / whole[label]:.1f}x"]
        yield [
            label,
            *(["", ""] if label == "Floor" else ratio),
            spread(timings, "steady"),
            f"{steady / median(timings, 'steady'):.1f}x",
            f"{median(timings, 'steady') / least:.2f}x",
        ]


def mixed(data: Path, repeats: int) -> Table:
    """Repeat the Protea paper's second experiment: clients of mixed sizes under a memory budget.

    Only the settings that stay within the budget are timed.
    """
    workload = Workload("mixed", 12, 12, data)
    budget = ("--memory", str(MIXED_BUDGET_BYTES))
    by_hand = (*budget, "--no-profiling", "--workers", "1", "--threads", str(usable_cores()))
    engines = {
        "Flower, num_cpus=1": flower(1),
        "Flower, num_cpus=2": flower(2),
        "Umbel, no profiling, one client on all cores": umbel(*by_hand),
        "Umbel, no profiling, a client for each core": umbel(*budget, "--no-profiling"),
        "Umbel": umbel(*budget),
    }
    peaks = {
        label: measure(engine, replace(workload, rounds=2), watch_memory=True).peak_bytes
        for label, engine in engines.items()
    }
    together = umbel("--client-memory", "1MB")  # understated, so that both clients start at once
    two = measure(together, Workload("largest", 2, 2, data), watch_memory=True)
    peaks = {"Two of the largest clients at once": two.peak_bytes, **peaks}
    print(f"peak bytes: {peaks}", file=sys.stderr)
    keepers = [label for label in engines if peaks[label] <= MIXED_BUDGET_BYTES]
    rivals = [label for label in keepers if label.startswith("Flower")]
    if not rivals:
        raise SystemExit("no setting of Flower keeps the budget on this machine")
    samples = in_turn({k: partial(measure, engines[k], workload) for k in keepers}, repeats)
    fastest = min(median(samples[label], "steady") for label in rivals)
    yield ["`mixed`", "Peak, MB", "Steady round, s", "Speed-up"]
    for label, peak in peaks.items():
        cells = ["breaks the budget" if peak > MIXED_BUDGET_BYTES else "", ""]
        if runs := samples.get(label):
            cells = [spread(runs, "steady"), f"{fastest / median(runs, 'steady'):.2f}x"]
        yield [label, f"{peak / MB:,.0f}", *cells]


def scale(data: Path, repeats: int) -> Table:
    """Time many clients and many rounds. `empty` clients do no work, so only Umbel's cost shows."""
    samples = in_turn(
        {
            "start": partial(measure, umbel(), Workload("tiny", 100_000, 1000, data, rounds=2)),
            "many": partial(measure, umbel(), Workload("empty", 100_000, 1000, data, rounds=205)),
            "all": partial(measure, umbel(), Workload("empty", 100_000, 100_000, data, rounds=2)),
            "few": partial(measure, umbel(), Workload("empty", 1000, 1000, data, rounds=15)),
        },
        repeats,
    )

    def around(label: str, number: int) -> str:
        seconds = [s for run in samples[label] for s in run.rounds[number - 6 : number + 5]]
        return f"{statistics.median(seconds):.3f}"

    yield ["1,000 clients a round, but for the last row", "Seconds"]
    yield ["`tiny`, 100,000 clients: from import to first call", spread(samples["start"], "start")]
    yield ["`empty`, 1,000 clients: round 10", around("few", 10)]
    yield ["`empty`, 100,000 clients: round 10", around("many", 10)]
    yield ["`empty`, 100,000 clients: round 200", around("many", 200)]
    yield ["`empty`, all 100,000 clients in one round", spread(samples["all"], "steady")]


def memory(data: Path, repeats: int) -> Table:
    """Measure the peak memory of all processes, with more clients a round and against Flower."""
    large = Workload("large", 100, 20, data)
    runs = {
        "20 updates of 20 MB": (umbel(), Workload("medium", 200, 20, data)),
        "200 updates of 20 MB": (umbel(), Workload("medium", 200, 200, data)),
        "`large`, Flower, num_cpus=1": (flower(1), large),
        "`large`, Flower, num_cpus=2": (flower(2), large),
        "`large`, Umbel": (umbel(), large),
    }
    samples = in_turn(
        {label: partial(measure, *run, watch_memory=True) for label, run in runs.items()}, repeats
    )
    few, _, *flowers, _ = (median(timings, "peak_bytes") for timings in samples.values())
    yield ["Memory", "Peak, MB", "Ratio"]
    for label, timings in samples.items():
        peak, base = median(timings, "peak_bytes"), min(flowers) if "large" in label else few
        low, high = (pick(run.peak_bytes for run in timings) / MB for pick in (min, max))
        yield [label, f"{peak / MB:,.0f} ({low:,.0f} to {high:,.0f})", f"{peak / base:.2f}x"]


def client_state(data: Path, repeats: int) -> Table:
    """Measure the peak memory of all processes, when every client changes 2 MB of state a round."""
    runs = {
        f"{count:,}": partial(
            measure, umbel(), Workload("personal", count, count, data, 2), watch_memory=True
        )
        for count in (200, 2000)
    }
    yield ["Clients with 2 MB of state", "Peak, MB"]
    for label, timings in in_turn(runs, repeats).items():
        peaks = [timing.peak_bytes / MB for timing in timings]
        yield [label, f"{statistics.median(peaks):,.0f} ({min(peaks):,.0f} to {max(peaks):,.0f})"]


def profiler(data: Path, repeats: int) -> Table:
    """Measure the CPU time that profiling adds to a call."""
    ratios = [overhead(Workload("cnn", 100, 20, data)) for _ in range(repeats)]
    yield ["Profiler", "Added CPU time"]
    low, middle, high = min(ratios) - 1, statistics.median(ratios) - 1, max(ratios) - 1
    yield ["`cnn`", f"{middle:.1%} ({low:.1%} to {high:.1%})"]


SUITES: dict[str, Callable[[Path, int], Table]] = {
    "tiny": partial(speed, "tiny", 3597, 500),
    "cnn": partial(speed, "cnn", 100, 20),
    "large": partial(speed, "large", 100, 20),
    "mixed": mixed,
    "scale": scale,
    "memory": memory,
    "client-state": client_state,
    "profiler": profiler,
}
