"""Suggests `--buffer` if a run waits for stragglers, and `--compress` if it waits for links."""

from collections.abc import Iterator
from statistics import median_low

from umbel.report.parts import Finding
from umbel.report.runs.readers.events import RoundLine
from umbel.report.runs.run import RunData
from umbel.report.runs.sections.participation import round_seconds
from umbel.report.runs.wording import percent

_NOTABLE_SHARE = 0.3


def findings(run: RunData) -> Iterator[Finding]:
    """Say what the rounds waited for, where that is notable, with the flag if the app takes it."""
    lengths = round_seconds(run)
    if not (total := sum(lengths)):
        return
    waits = [line.waits for line in run.rounds]
    idle = min(sum(max(w.training_seconds - w.reply_seconds, 0) for w in waits) / total, 1)
    if idle >= _NOTABLE_SHARE:
        yield Finding(
            f"The rounds waited for stragglers for {percent(idle)} of their time: that is how "
            "long training went on after the average client had replied."
        )
        if sizes := [w.buffer for w in waits if w.buffer]:
            yield Finding(
                f"Try --buffer {median_low(sizes)}, which ends each round after that many "
                "updates, while the slower clients go on training."
            )
    training = [w.training_seconds or length for w, length in zip(waits, lengths, strict=True)]
    on_links = sum(s * _link_share(run, r) for s, r in zip(training, run.rounds, strict=True))
    if on_links / total >= _NOTABLE_SHARE:
        yield Finding(
            "Training waited for links: sending the model and the updates took about "
            f"{percent(min(on_links / sum(training), 1))} of a call's time."
        )
        if any(w.can_compress for w in waits):
            yield Finding("Try --compress 4bit, which sends the model in 8 bits and updates in 4.")


def _link_share(run: RunData, line: RoundLine) -> float:
    """The part of a training call that transfers take. A cluster has only its nodes' mean rates."""
    if not run.nodes:
        return line.waits.link_share
    if not (line.participants and line.waits.reply_seconds):
        return 0.0
    bits = 8 * (line.upload_bytes or 0) / len(line.participants)
    nodes = [run.nodes[client] for client in line.participants if client < len(run.nodes)]
    rates = (
        rate for n in nodes if n.name != line.aggregator for rate in (n.uplink_bps, n.downlink_bps)
    )
    seconds = sum(bits / rate for rate in rates if rate) / len(line.participants)
    return min(seconds / line.waits.reply_seconds, 1)
