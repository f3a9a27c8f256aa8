"""Runs one phase of a round: sends its messages, and drops the late and the faulty replies."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault, in_place_of
from umbel.flower.codec.content import all_metrics_in, statistical_utility
from umbel.rounds.network import Arrival, Network
from umbel.rounds.screening.screen import Screen
from umbel.rounds.selector import ClientSelector
from umbel.rounds.speedups import BufferCheck
from umbel.rounds.tracker import RoundTracker
from umbel.selection.history import TrainingOutcome
from umbel.selection.stragglers import Cutoff, closing_time

_T = TypeVar("_T")

SendPhase = Callable[[Grid, Sequence[Message], float | None, Cutoff], list[Arrival]]
"""Sends a phase's messages through the app's Grid, with its timeout, and waits until the cutoff."""


class _PhaseResult(NamedTuple):
    """The replies for the strategy, and what the selector is to learn of each client."""

    replies: list[Message]
    outcomes: list[TrainingOutcome]
    metrics: Mapping[int, Mapping[str, object]]


@dataclass(frozen=True, slots=True, kw_only=True)
class PhaseExchange:
    """Sends the messages of one strategy, and decides which replies it gets."""

    grid: Grid
    """The Grid that the app has given, which may be its own wrapper of Umbel's."""
    send_phase: SendPhase
    timeout: float | None
    network: Network
    selector: ClientSelector
    tracker: RoundTracker
    screen: Screen | None
    noisy_replies: int | None
    """The number of replies for which a wrapper for differential privacy scales its noise."""
    needs_utility: bool
    """Whether the selection policy needs each reply's loss."""
    buffer_check: BufferCheck | None = None

    def train(self, messages: Sequence[Message], aggregate: Callable[[list[Message]], _T]) -> _T:
        """Have the clients train, and return what `aggregate` makes of their replies."""
        self.selector.check_count(len(messages))
        replies, outcomes, metrics = self._exchange(messages, is_training=True)
        check = self.buffer_check
        with check.aggregating(messages, replies) if check else nullcontext():
            result = aggregate(replies)
        self.learn(outcomes, metrics)
        return result

    def learn(
        self, outcomes: Sequence[TrainingOutcome], metrics: Mapping[int, Mapping[str, object]]
    ) -> None:
        """Tell the selector how the round's training has gone, once it has been aggregated."""
        failed = self.tracker.failed_in_training()  # the aggregation may have dropped more
        self.selector.learn(
            [
                o._replace(is_usable=False, worth=None) if o.client in failed else o
                for o in outcomes
            ],
            {client: values for client, values in metrics.items() if client not in failed},
        )

    def learn_from_own_calls(self) -> None:
        """Tell the selector of the training that the app has sent by itself, as SecAgg+ does."""
        if outcomes := self.tracker.own_training():
            self.selector.learn(outcomes, {})

    def evaluate(self, messages: Sequence[Message]) -> list[Message]:
        """Have the clients evaluate, and return their replies."""
        return self._exchange(messages, is_training=False).replies

    def _exchange(self, messages: Sequence[Message], *, is_training: bool) -> _PhaseResult:
        """Send the messages, and replace each faulty reply by an error.

        A late reply is left out, as after Flower's timeout, and is never seen again.
        """
        some_are_offline = self.noisy_replies and len(self.network.online()) < self.network.clients
        phase = "train" if is_training else "evaluate"
        cutoff = self.selector.cutoff(phase, len(messages), self.timeout or math.inf)
        arrivals = self.send_phase(self.grid, messages, self.timeout, cutoff)
        faults = self._faults(arrivals, is_training)
        is_usable = [
            a.is_cut_off or (a.reply.has_content() and i not in faults)
            for i, a in enumerate(arrivals)
        ]
        seconds = [arrival.seconds for arrival in arrivals]
        closing = closing_time(seconds, is_usable, cutoff)
        self.selector.note_times(phase, [min(s, closing) for s in compress(seconds, is_usable)])
        late = _late_replies(messages, arrivals, is_usable, closing, cutoff)
        unfinished = {a.client for i, a in enumerate(arrivals) if i in late or a.lost}
        self.network.end_phase(closing, unfinished)
        last = [a for i, a in enumerate(arrivals) if a.seconds == closing and i not in late]
        if is_training and closing and len(last) == 1:  # a tie has no straggler
            self.tracker.waited(last[0].client, closing)
        if is_training and closing and self.network.is_timed:
            mean = math.fsum(min(s, closing) for s in seconds) / len(seconds)
            self.tracker.statistics.waits |= {"training_seconds": closing, "reply_seconds": mean}

        usable = [a for i, a in enumerate(arrivals) if is_usable[i] and i not in late]
        replies, withheld = [], []
        for index, (reply, _, lost, _) in enumerate(arrivals):
            if index in late:
                self.tracker.dropped(reply, None, has_arrived=False)
                withheld.append(reply)
            elif fault := faults.get(index):
                self.tracker.dropped(reply, fault, has_arrived=not lost)
                replies.append(in_place_of(reply, fault))
            else:
                replies.append(reply)
        if is_training and messages and self.noisy_replies:
            # If all nodes are online and the app asks too few, it runs as it would under Flower.
            wanted = self.noisy_replies if some_are_offline else min(cutoff.enough, len(messages))
            replies = self._keep_private(replies, withheld, int(wanted))
        if not is_training:
            return _PhaseResult(replies, [], {})
        late_clients = {arrivals[index].client for index in late}
        metrics = {a.client: all_metrics_in(a.reply.content) for a in usable if self.needs_utility}
        return _PhaseResult(
            replies, self._outcomes(messages, usable, late_clients, closing), metrics
        )

    def _keep_private(
        self, replies: list[Message], late: list[Message], wanted: int
    ) -> list[Message]:
        """The replies for a privacy wrapper, whose noise is scaled for `wanted` of them.

        The wrapper discards a round with any error. So it gets no error if enough replies are
        usable, and at least one if they are not.
        """
        usable = [reply for reply in replies if reply.has_content()]
        if len(usable) >= wanted:
            return usable
        replies += [in_place_of(reply, Fault("timeout", "the reply came late")) for reply in late]
        if replies and len(replies) == len(usable):
            replies[0] = in_place_of(replies[0], Fault("dropout", "too few clients have replied"))
        self.tracker.notify(
            f"differential privacy discards the round, since only {len(usable):,} of the "
            f"{wanted:,} replies that it needs are usable",
            topic=("noise", self.tracker.number),
        )
        return replies

    def _faults(self, arrivals: Sequence[Arrival], is_training: bool) -> dict[int, Fault]:
        lost = {index: arrival.lost for index, arrival in enumerate(arrivals) if arrival.lost}
        if not self.screen:
            return lost
        replies = [arrival.reply for arrival in arrivals]
        return self.screen.faults(replies, is_training=is_training) | lost

    def _outcomes(
        self, messages: Sequence[Message], usable: Sequence[Arrival], late: set[int], closing: float
    ) -> list[TrainingOutcome]:
        sent = {client_of(message.metadata.dst_node_id): message.content for message in messages}
        outcomes = {
            client: TrainingOutcome(client, closing, False, client in late) for client in sent
        }
        for arrival in (arrival for arrival in usable if arrival.client in sent):
            client, content = arrival.client, arrival.reply.content
            worth = statistical_utility(content, sent[client]) if self.needs_utility else None
            outcomes[client] = TrainingOutcome(client, arrival.seconds, True, worth=worth)
        return list(outcomes.values())


def _late_replies(
    messages: Sequence[Message],
    arrivals: Sequence[Arrival],
    is_usable: Sequence[bool],
    closing: float,
    cutoff: Cutoff,
) -> set[int]:
    """The indices of the replies that came after the wait had ended, `closing` after the send."""
    late = {index for index, a in enumerate(arrivals) if a.seconds > closing or a.is_cut_off}
    if cutoff.enough < len(
        arrivals
    ):  # of replies that tie, keep the clients that were chosen first
        rank = {client_of(m.metadata.dst_node_id): place for place, m in enumerate(messages)}
        order = sorted(
            (index for index, good in enumerate(is_usable) if good),
            key=lambda index: (arrivals[index].seconds, rank.get(arrivals[index].client, 0)),
        )
        late.update(order[int(cutoff.enough) :])
    return late
