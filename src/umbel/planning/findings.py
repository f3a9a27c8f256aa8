"""Describes a plan in sentences, for the terminal and for an HTML page."""

import itertools
from collections.abc import Sequence

from umbel.planning.results import MIN_GAIN, AppPlan, Deadline, Evidence, Plan, Share, Speedup
from umbel.planning.scenario import Scenario
from umbel.units import format_bits, format_count, format_hertz, format_seconds

PHASE_NAMES = {
    "distribute": "Handing out the examples",
    "compute": "Computing",
    "upload": "Uploading updates",
    "multicast": "Sending the model back",
}
_REMEDIES = {
    "distribute": "A faster downlink or smaller examples",
    "compute": "Faster devices",
    "upload": "A faster uplink or smaller updates",
    "multicast": "A faster downlink or a smaller model",
}


def describe_scenario(scenario: Scenario, shares: Sequence[Share] = ()) -> str:
    """Summarise the settings in a line, without those that a fleet's devices override."""
    up, down = scenario.snr_up_db, scenario.snr_down_db
    snr = f" at {up:g} dB" if up == down else f" at {up:g} dB up and {down:g} dB down"
    passes = round(1 / scenario.local_accuracy)
    work = "1 pass a round" if passes <= 1 else f"{passes:,} passes a round"
    band = format_hertz(scenario.bandwidth_hz)
    if not shares:
        work += f" at {scenario.compute_cost_seconds:g} s an example"
        band += snr
    parts = [
        f"{format_count(scenario.examples, 'example')} of {format_bits(scenario.example_bits)}",
        work,
        f"updates of {format_bits(scenario.update_bits)}",
    ]
    if _has_radios(shares):
        parts.append(f"{band}, {scenario.channel}")
    return "; ".join(parts)


def headline(plan: Plan) -> str:
    """Return the sentence that gives the best count and its time."""
    best = plan.best
    advice = "One device is best" if best.devices == 1 else f"Use {best.devices:,} devices"
    text = f"{advice}: {format_seconds(best.seconds)}"
    if 120 <= best.seconds < 1e5:
        text += f" ({best.seconds:,.1f} s)"
    rounds = format_count(round(best.rounds), "round")
    text += f" for about {rounds}" if plan.evidence else f" for {rounds}"
    if _has_radios(plan.shares):
        text += f", and within {format_seconds(plan.p95_seconds)} in 95% of runs"
    return f"{text} (only extrapolated)" if plan.evidence and not plan.trial else text


def findings(plan: Plan) -> list[str]:
    """Return the sentences that follow the headline."""
    best = plan.best
    share = getattr(best, f"{plan.bottleneck}_seconds") / (best.seconds or 1)
    lines = [
        f"The bottleneck is {PHASE_NAMES[plan.bottleneck].lower()}, at {share:.0%} of the time. "
        f"{_REMEDIES[plan.bottleneck]} would help most.",
        f"Within 5% of the best time: {_near_best(plan, 'device')}.",
    ]
    if plan.deadline:
        lines.append(_deadline(plan.deadline, best.seconds))
    if check := plan.monte_carlo:
        lines.append(
            f"Monte Carlo, from {format_count(check.rounds, 'round')} of drawn fades: "
            f"{check.seconds:.5g} s, give or take {check.standard_error_seconds:.1g}, against "
            f"{best.seconds:.5g} s; 95th percentile {check.p95_seconds:.5g} s, "
            f"against {plan.p95_seconds:.5g} s."
        )
    if plan.scenario.channel == "jensen":
        lines.append(
            "Jensen's figure is optimistic: on that channel, the true mean time is infinite."
        )
    if plan.evidence:
        lines += [_evidence(plan.evidence, "device"), _trial(plan)]
    else:
        case = "worst case for equal shares" if plan.shares else "worst case"
        lines.append(
            f"The rounds are the paper's {case}. Real "
            "runs take far fewer, and often favour fewer devices: --data FILE measures them."
        )
    return lines


def app_headline(plan: AppPlan) -> str:
    """Return the sentence that gives an app's best count of clients and its time."""
    best = plan.best
    advice = (
        "One client a round is best"
        if best.devices == 1
        else f"Train {best.devices:,} clients a round"
    )
    rounds = format_count(round(best.rounds), "round")
    return f"{advice}: {plan.target} in about {format_seconds(best.seconds)}, and {rounds}"


def app_findings(plan: AppPlan) -> list[str]:
    """Return the sentences that follow an app's headline."""
    count = plan.best.devices
    settings = f"min_train_nodes={count} and fraction_train={count / plan.clients:.3g} or less"
    if count == plan.clients:
        settings = "fraction_train=1.0"
    return [
        f"Within 5% of the best time: {_near_best(plan, 'client')}.",
        _evidence(plan.evidence, "client"),
        f"To follow it, give the strategy {settings}.",
        f"Or give umbel simulate or umbel node --clients-per-round {count}.",
    ]


def speedup_findings(plan: AppPlan) -> list[str]:
    """Return a sentence on each trial of `--buffer` and `--compress`."""
    return [f"{speedup.flags}{_verdict(speedup, plan)}" for speedup in plan.speedups]


def advised_command(plan: AppPlan) -> str | None:
    """Return the command of the quickest run. Both flags must clearly beat either one alone."""
    helpful = [speedup for speedup in plan.speedups if speedup.verdict == "helps"]

    def merit(speedup: Speedup) -> float:
        return (speedup.gain or 0) / (MIN_GAIN if speedup.buffer and speedup.compress else 1)

    return max(helpful, key=merit).command if helpful else plan.command


def _verdict(speedup: Speedup, plan: AppPlan) -> str:
    """The rest of the sentence that begins with the flags."""
    if speedup.reason:
        cause = speedup.reason.strip().splitlines()[0].removeprefix("--buffer cannot be used: ")
        what = "is refused for this app" if speedup.verdict == "refused" else "made a pilot fail"
        return f" {what}: {cause.removesuffix('.')}."
    who = (
        ""
        if speedup.devices == plan.best.devices
        else f", with {speedup.devices:,} clients at once,"
    )
    if speedup.seconds is None or speedup.gain is None:
        last = speedup.pilots[-1]
        time = format_seconds(last.simulated_seconds or 0)
        after = f"{format_count(last.rounds, 'round')} and {time}"
        if speedup.verdict == "out-of-rounds":
            return (
                f"{who} could not be judged: the app's rounds ran out short of the target, after "
                f"{after}. Give it more rounds, with --run-config."
            )
        return f"{who} would not help: a pilot was still short of the target after {after}."
    times = (
        f"{format_seconds(speedup.seconds)}, against "
        f"{format_seconds(speedup.seconds * speedup.gain)} with the same seeds"
    )
    if speedup.verdict == "helps":
        return f"{who} would help: {times}, or {speedup.gain:.1f} times as fast."
    if speedup.verdict == "unclear":
        return f"{who} may or may not help: {times}, which disagree. Raise --repeats to tell."
    return f"{who} would not help: {times}."


def _has_radios(shares: Sequence[Share]) -> bool:
    return not shares or any(share.upload_hz for share in shares)


def _evidence(evidence: Evidence, noun: str) -> str:
    pilots, (min_count, max_count) = evidence.pilots, evidence.devices_range
    low, high = map(format_seconds, evidence.seconds_range)
    counts = (
        format_count(max_count, noun)
        if min_count == max_count
        else f"{min_count:,} to {max_count:,} {noun}s"
    )
    return (
        f"From {format_count(len(pilots), 'pilot')} of {sum(p.rounds for p in pilots):,} rounds in "
        f"all, the best count is likely {counts}, and the time at the one advised {low} to {high}. "
        f"It is within 5% of the best in {evidence.confidence:.0%} of the fits that they allow."
    )


def _trial(plan: Plan) -> str:
    """Say whether the advice was checked, and give the command that follows it."""
    text = "The time is only extrapolated: no pilot of that count ran to the end."
    if trial := plan.trial:
        text = (
            f"Checked by training to the end: {format_count(trial.rounds, 'round')}, "
            f"which take {format_seconds(trial.seconds)} on the devices."
        )
    if plan.command:
        text += f" To {'repeat that run' if trial else 'follow the advice'}:\n  {plan.command}"
    return text


def _deadline(deadline: Deadline, min_seconds: float) -> str:
    limit = f"the deadline of {format_seconds(deadline.seconds)}"
    if deadline.devices is None:
        over = format_seconds(min_seconds - deadline.seconds)
        return f"No count of devices meets {limit}; the best misses it by {over}."
    surely = "none" if deadline.p95_devices is None else f"{deadline.p95_devices:,}"
    return (
        f"The fewest devices that meet {limit}: {deadline.devices:,} on average, "
        f"and {surely} in 95% of runs."
    )


def _near_best(plan: Plan | AppPlan, noun: str) -> str:
    """Describe the counts near the best, as in `3 to 7, 9 devices`."""
    counts, tried = plan.near_best, [point.devices for point in plan.curve]
    runs = [list(run) for is_in, run in itertools.groupby(tried, set(counts).__contains__) if is_in]
    spans = [f"{run[0]:,} to {run[-1]:,}" if len(run) > 1 else f"{run[0]:,}" for run in runs]
    if len(spans) > 4:
        return f"{len(counts):,} of the counts from {counts[0]:,} to {counts[-1]:,} {noun}s"
    return f"{', '.join(spans)} {noun}{'s' if counts[-1] > 1 else ''}"
