"""Holds the replies that come in one round, and has the strategy aggregate them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from flwr.app import ArrayRecord, Message

from umbel.flower.adapter import ServerAdapter
from umbel.flower.app.strategies import has_stock_methods
from umbel.flower.codec.content import all_metrics_in, statistical_utility
from umbel.flower.patches.internals import new_message
from umbel.rounds.buffering.calls import BufferedCall
from umbel.rounds.buffering.refusals import NOT_MODELS, refuse
from umbel.rounds.buffering.updates import mean_model, rebased, replies_are_models
from umbel.rounds.exchange import PhaseExchange
from umbel.rounds.network import Arrival
from umbel.selection.history import TrainingOutcome


class _Entry(NamedTuple):
    call: BufferedCall
    reply: Message
    is_usable: bool


class UpdateBuffer:
    """The training calls that have ended in the present round. Each client has at most one."""

    def __init__(self, adapter: ServerAdapter, exchange: PhaseExchange) -> None:
        self.usable = 0
        """How many of the replies have passed the first screening."""
        self.knows_replies = has_stock_methods(adapter.strategy, "aggregate_train", "aggregate_fit")
        """Whether the strategy is known to take the replies for trained models."""
        self._adapter, self._exchange = adapter, exchange
        self._entries: dict[int, _Entry] = {}
        self._outcomes: list[TrainingOutcome] = []
        self._metrics: dict[int, Mapping[str, object]] = {}

    def add(self, call: BufferedCall, arrival: Arrival, *, has_failed: bool) -> None:
        """Take in a reply. One that is faulty does not count towards a full buffer."""
        exchange, client, reply = self._exchange, call.draft.client, arrival.reply
        is_usable = not (has_failed or (exchange.screen and exchange.screen.is_faulty(reply)))
        worth = None
        if is_usable and exchange.needs_utility:
            worth = statistical_utility(reply.content, call.draft.content)
            self._metrics[client] = all_metrics_in(reply.content)
        self.usable += is_usable
        self._entries[client] = _Entry(call, reply, is_usable)
        self._outcomes.append(TrainingOutcome(client, arrival.seconds, is_usable, worth=worth))

    def add_late(self, client: int, seconds: float) -> None:
        """Record a call that has been given up after this long."""
        self._outcomes.append(TrainingOutcome(client, seconds, False, is_late=True))

    def aggregate(
        self,
        number: int,
        models: Mapping[int, ArrayRecord],
        aggregate: Callable[[list[Message], list[Message]], None],
    ) -> dict[int, int]:
        """Give `aggregate` the messages and the replies, and return each used update's staleness.

        `models` has the model with which each round began, from the oldest that is still out.
        """
        entries = [entry for _, entry in sorted(self._entries.items())]
        self._entries, self.usable = {}, 0
        staleness = {e.call.draft.client: number - e.call.round for e in entries if e.is_usable}
        messages = [entry.call.draft.message() for entry in entries]
        replies = [self._fresh(entry, number, models) for entry in entries]
        mean = None
        if staleness and not self.knows_replies:
            answers = zip(entries, replies, strict=True)
            usable = [(r.content, e.call.draft.content) for e, r in answers if e.is_usable]
            if not (mean := mean_model(usable, models[number])):
                refuse(NOT_MODELS)
        del entries
        aggregate(messages, self._screened(replies))
        if mean:
            verdict = replies_are_models(mean, models[number], self._adapter.arrays)
            if verdict is False:
                refuse(NOT_MODELS)
            self.knows_replies = bool(verdict)
        failed = self._exchange.tracker.failed_in_training()
        return {client: rounds for client, rounds in staleness.items() if client not in failed}

    def teach_selector(self) -> None:
        """Tell the selector how the round's calls have gone."""
        self._exchange.learn(self._outcomes, self._metrics)
        self._outcomes, self._metrics = [], {}

    def _fresh(self, entry: _Entry, number: int, models: Mapping[int, ArrayRecord]) -> Message:
        call, reply, is_usable = entry
        if not is_usable or call.round == number:
            return reply
        then, now, staleness = models[call.round], models[number], number - call.round
        content = rebased(reply.content, call.draft.content, then, now, staleness)
        return new_message(reply.metadata, content)

    def _screened(self, replies: list[Message]) -> list[Message]:
        if not (screen := self._exchange.screen):
            return replies
        screen.received(replies)
        return screen.replace_unusable(replies, is_training=True)
