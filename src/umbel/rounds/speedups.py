"""Finds out whether an app would accept `--buffer`, so that a report suggests it only then."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from flwr.app import Message

from umbel.errors import InputError
from umbel.flower.adapter import ServerAdapter
from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import has_stock_methods
from umbel.flower.codec.weights import snapshot
from umbel.rounds.buffering import refusals
from umbel.rounds.buffering.calls import Draft
from umbel.rounds.buffering.updates import mean_model, replies_are_models
from umbel.rounds.tracker import RoundTracker
from umbel.runs.events import Notice

_SAMPLED_REPLIES = 4


def passes(check: Callable[[RoundTracker], object]) -> bool:
    """Whether a check neither refuses nor warns. The user is told nothing."""
    notices: list[Notice] = []
    try:
        check(RoundTracker(notices.append))
    except InputError:
        return False
    return not notices


class BufferCheck:
    """Makes a buffered run's checks on the first rounds of a strategy that is not buffered."""

    def __init__(self, adapter: ServerAdapter, grid: object, tracker: RoundTracker) -> None:
        self._adapter, self._grid, self._tracker = adapter, grid, tracker
        self._is_accepted: bool | None = None

    @contextmanager
    def aggregating(
        self, messages: Sequence[Message], replies: Sequence[Message]
    ) -> Iterator[None]:
        """Watch an aggregation, and then record the smallest buffer, of half a round or more."""
        sizes = range(max(1, len(messages) // 2), len(messages))
        sizes = sizes[bisect.bisect_left(sizes, True, key=partial(self._allows, len(messages))) :]
        if sizes and self._is_accepted is None:
            yield from self._check_round(messages, replies)
        else:
            yield
        if sizes and self._is_accepted:
            self._tracker.statistics.waits["buffer"] = sizes[0]

    def _allows(self, places: int, size: int) -> bool:
        def check(quiet: RoundTracker) -> None:
            refusals.check_server(self._adapter, self._grid, size, quiet)
            refusals.check_momentum(self._adapter.strategy, size, places)

        return passes(check)

    def _check_round(
        self, messages: Sequence[Message], replies: Sequence[Message]
    ) -> Iterator[None]:
        """Yields for the aggregation, which may not yet tell if replies are taken for models."""
        adapter, model = self._adapter, snapshot(self._adapter.arrays)
        drafts = Draft.of_all(messages)
        is_sound = passes(lambda _: refusals.check_messages(drafts, model))
        is_sound &= not adapter.calls_own_proxies
        if not is_sound or has_stock_methods(adapter.strategy, "aggregate_train", "aggregate_fit"):
            self._is_accepted = is_sound
            yield
            return
        sent = {draft.client: draft.content for draft in drafts}
        usable = [reply for reply in replies if reply.has_content()][:_SAMPLED_REPLIES]
        pairs = [(reply.content, sent[client_of(reply.metadata.src_node_id)]) for reply in usable]
        mean = mean_model(pairs, model)
        yield
        if usable:
            self._is_accepted = bool(mean) and replies_are_models(mean, model, adapter.arrays)
