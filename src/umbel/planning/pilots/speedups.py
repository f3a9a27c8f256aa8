"""Finds whether `--buffer` and `--compress` take an app to its target sooner, from pilots."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from umbel.errors import InputError, RunError
from umbel.planning.results import MIN_GAIN, Pilot, Speedup, Verdict

RunSpeedup = Callable[[Speedup, int, float], Pilot]
"""Runs a pilot with a speedup's flags, given a seed and a limit in simulated seconds."""

SCHEME = "4bit"
_GIVE_UP_RATIO = 1.5  # a pilot stops once it has taken this many times the slowest without flags


def plain_pilots(run: RunSpeedup, earlier: Sequence[Pilot], repeats: int) -> list[Pilot]:
    """Run the best count with new seeds, since its `earlier` ones made it best partly by luck.

    One that misses the target is replaced by an earlier one.
    """
    flags, first = Speedup(devices=earlier[0].devices), max(pilot.seed for pilot in earlier) + 1
    fresh = [run(flags, seed, math.inf) for seed in range(first, first + repeats)]
    return [pilot for pilot in (*fresh, *earlier) if pilot.is_finished][:repeats]


def try_speedups(run: RunSpeedup, plain: Sequence[Pilot], max_count: int) -> Iterator[Speedup]:
    """Try each flag with the seeds of the `plain` pilots, which had none, and then both flags.

    A buffer holds as many updates as a plain round has, and twice as many clients train, as far as
    `max_count` allows. The app then needs about as many rounds as before.
    """
    count = plain[0].devices
    at_once, alone = min(2 * count, max_count), []
    if at_once > 1:
        alone.append(_judge(run, plain, Speedup(devices=at_once, buffer=at_once // 2)))
    alone.append(_judge(run, plain, Speedup(devices=count, compress=SCHEME)))
    yield from alone
    verdicts = {speedup.verdict for speedup in alone}
    if at_once > 1 and verdicts & {"helps", "unclear"} and not verdicts & {"refused", "failed"}:
        yield _judge(run, plain, Speedup(devices=at_once, buffer=at_once // 2, compress=SCHEME))


def _judge(run: RunSpeedup, plain: Sequence[Pilot], flags: Speedup) -> Speedup:
    """Run the pilots, up to the first that misses the target, and compare them seed by seed."""
    before = [pilot.simulated_seconds or 0 for pilot in plain]
    pilots: list[Pilot] = []
    for other, other_seconds in zip(plain, before, strict=True):
        try:
            pilots.append(pilot := run(flags, other.seed, _GIVE_UP_RATIO * max(before)))
        except (InputError, RunError) as error:  # the same run without the flags has worked
            verdict: Verdict = "refused" if isinstance(error, InputError) else "failed"
            return replace(flags, verdict=verdict, reason=str(error), pilots=tuple(pilots))
        if not pilot.is_finished:
            could_win = (pilot.simulated_seconds or 0) * MIN_GAIN < other_seconds
            verdict = "out-of-rounds" if could_win else "no-gain"
            return replace(flags, verdict=verdict, pilots=tuple(pilots))
    after = [pilot.simulated_seconds or 0 for pilot in pilots]
    seconds = statistics.fmean(after)
    gain = statistics.fmean(before) / seconds if seconds else 1.0
    pairs = list(zip(after, before, strict=True))
    if gain >= MIN_GAIN and all(new < old for new, old in pairs):
        verdict = "helps"
    else:
        verdict = "unclear" if any(new * MIN_GAIN < old for new, old in pairs) else "no-gain"
    return replace(flags, verdict=verdict, seconds=seconds, gain=gain, pilots=tuple(pilots))
