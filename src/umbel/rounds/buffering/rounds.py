"""Runs rounds that each end after K updates, while the other clients go on training.

A client has one call at a time. Once its call has ended, it is not called again before the next
round. So it trains once on a model, has at most one update in a buffer, and on a cluster still
holds its last reply if a new aggregator asks for that again.
"""

import json
import math
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from umbel.flower.adapter import Phase, ServerAdapter
from umbel.flower.app.strategies import min_nodes
from umbel.flower.calls import fault_in
from umbel.flower.codec.content import size_of, wire_size
from umbel.flower.codec.weights import snapshot
from umbel.flower.patches.sampling import override_sampling
from umbel.rounds.buffering import refusals
from umbel.rounds.buffering.buffer import UpdateBuffer
from umbel.rounds.buffering.calls import BufferedCall, CallCollector, Draft, drafts_in, drafts_state
from umbel.rounds.buffering.evaluation import Evaluation, evaluation_places
from umbel.rounds.buffering.places import Waitlist
from umbel.rounds.checkpointer import Restored
from umbel.rounds.exchange import PhaseExchange
from umbel.rounds.options import RoundOptions
from umbel.rounds.phases import Phases


class BufferedPhases:
    """The rounds of one strategy under `--buffer`, and the calls that outlast them."""

    def __init__(
        self,
        options: RoundOptions,
        adapter: ServerAdapter,
        exchange: PhaseExchange,
        collector: CallCollector,
        last_round: int,
    ) -> None:
        assert options.buffer is not None
        self._size = options.buffer
        self._max_staleness = math.inf if options.max_staleness is None else options.max_staleness
        limits = [t for t in (adapter.timeout, options.deadline) if isinstance(t, int | float)]
        self._timeout = min(limits, default=None)
        self._adapter, self._exchange, self.collector = adapter, exchange, collector
        self._tracker, self._network = exchange.tracker, exchange.network
        self._last_round = last_round
        self._buffer = UpdateBuffer(adapter, exchange)
        self._calls: dict[int, BufferedCall] = {}
        self._training: set[int] = set()
        self._unstarted: list[BufferedCall] = []
        self._models: dict[int, ArrayRecord] = {}
        """The model with which a round began, for as long as a client trains on it."""
        self._queue: deque[Draft] = deque()
        """The present round's messages that wait for a free place."""
        self._places = 0
        self._has_checked_places = False
        self._passed_over: set[int] = set()
        self._evaluation: Evaluation | None = None

    def run(self, phases: Phases, number: int, point: Restored) -> None:
        """Run what is left of a round after `point`, the last checkpoint or the round before."""
        if point.position.is_whole:
            self._train(phases, number, is_planned=point.outgoing is not None)
            self._end_evaluation(phases, number)
            point = Restored(point.position)
        if number < self._last_round and point.position.is_whole:
            self._begin_evaluation(number)
            return
        self._cancel(self._calls)
        self._evaluation, self._models = None, {}
        phases.evaluate(number, point)
        if self._tracker.statistics.asked.get("evaluate"):
            self._tracker.statistics.evaluated_round = self._tracker.number

    def close(self) -> None:
        """Give up the calls that are in flight when the rounds end early."""
        self._cancel(self._calls)

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        calls = [(call.phase, call.round, self._timing_of(call)) for call in self._calls.values()]
        return {
            "drafts": drafts_state(call.draft for call in self._calls.values()),
            "calls": json.dumps(calls),  # which is far quicker to save than its many small values
            "models": self._models,
            "queue": drafts_state(self._queue),
            "places": self._places,
            "has_checked_places": self._has_checked_places,
            "knows_replies": self._buffer.knows_replies,
            "passed_over": np.fromiter(sorted(self._passed_over), np.int64),
            "evaluation": self._evaluation and self._evaluation.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave. The calls are sent again when the next round begins."""
        calls = zip(drafts_in(state["drafts"]), json.loads(state["calls"]), strict=True)
        for draft, (phase, number, timing) in calls:
            self._add(draft, phase, number).timing = timing
        self._models, self._places = state["models"], state["places"]
        self._queue = deque(drafts_in(state["queue"]))
        self._has_checked_places = state["has_checked_places"]
        self._buffer.knows_replies = state["knows_replies"]
        self._passed_over = set(state["passed_over"].tolist())
        self._evaluation = state["evaluation"] and Evaluation.from_state(state["evaluation"])

    # Training

    def _train(self, phases: Phases, number: int, *, is_planned: bool) -> None:
        """Rounds are numbered within their loop for the strategy, and within the run for calls."""
        present, screen = self._tracker.number, self._exchange.screen
        self._network.begin_phase(min_nodes(self._adapter.strategy, "train"))
        self._start_calls()  # those that a checkpoint has restored
        if not is_planned:
            self._plan(number)
            if phases.checkpointer and self._network.clients_outlive_server:
                phases.checkpointer.commit_before_training(number, [])
        if screen and (known := self._queue or [self._calls[c].draft for c in self._training]):
            screen.sent([known[0].message()])
        while self._buffer.usable < self._size:
            self._fill_places()
            if not (self._training or any(draft.client in self._calls for draft in self._queue)):
                break  # nobody is left who could fill the buffer
            self._collect()
        self._queue.clear()
        aggregate = partial(phases.aggregate, number)
        self._tracker.statistics.staleness = self._buffer.aggregate(
            present, self._models, aggregate
        )
        oldest = present + 1 - self._max_staleness
        for client in sorted(c for c in self._training if self._calls[c].round < oldest):
            call = self._calls[client]
            self._report_late(call, *self._cancel([client]))
        self._buffer.teach_selector()
        still_out = {self._calls[client].round for client in self._training}
        self._models = {key: model for key, model in self._models.items() if key in still_out}

    def _plan(self, number: int) -> None:
        """Decide on all that may be sent in this round, so that a cluster can commit it."""
        adapter, present, selector = self._adapter, self._tracker.number, self._exchange.selector
        model = self._models[present] = snapshot(adapter.arrays)
        evaluating = self._calls.keys() - self._training
        model_bytes = size_of(RecordDict({"arrays": model}))
        rank = partial(selector.rank, model_bytes, self._size, self._training)
        waitlist = Waitlist(
            present, self._size, rank, self._training, evaluating, self._passed_over
        )
        with override_sampling(waitlist.sample):
            drafts = self._configure("train", number)
        self._places, self._queue = waitlist.places(drafts), deque(waitlist.queue(drafts))
        if drafts:
            refusals.check_messages(drafts, model)
            selector.check_count(self._places)
        if drafts and not self._has_checked_places:
            sizes = self._size, self._places
            self._has_checked_places = refusals.check_places(*sizes, self._network, self._tracker)
            refusals.check_momentum(adapter.strategy, *sizes)
        if self._evaluation:
            count = evaluation_places(len(self._network.online()), self._places + self._size)
            left_out = self._calls.keys() | self._passed_over.intersection(
                d[0] for d in self._queue
            )
            for draft in self._evaluation.take(count - len(evaluating), left_out):
                self._add(draft, "evaluate", present)

    def _fill_places(self) -> None:
        """A client that is evaluating keeps its turn, and one that has gone offline loses it."""
        waiting: list[Draft] = []
        if self._queue and len(self._training) < self._places:
            online = self._network.online()
            while self._queue and len(self._training) < self._places:
                if (draft := self._queue.popleft()).client in self._calls:
                    waiting.append(draft)
                elif draft.client in online:
                    self._add(draft, "train", self._tracker.number)
                    self._passed_over.discard(draft.client)
        self._queue.extendleft(reversed(waiting))
        self._start_calls()

    # Evaluation

    def _begin_evaluation(self, number: int) -> None:
        """Clients evaluate one model at a time, so a round is left out while they are at it."""
        adapter = self._adapter
        if adapter.evaluates_on_server_first:
            adapter.evaluate_on_server(number)
        if not self._evaluation:
            self._network.begin_phase(min_nodes(adapter.strategy, "evaluate"))
            refusals.check_evaluation(made := self._configure("evaluate", number))
            if drafts := {draft.client: draft for draft in made}:
                self._evaluation = Evaluation(number, drafts, list(drafts))
            else:
                adapter.aggregate_evaluate(number, [], [])
        self._tracker.statistics.is_evaluating = bool(self._evaluation)
        if not adapter.evaluates_on_server_first:
            adapter.evaluate_on_server(number)

    def _end_evaluation(self, phases: Phases, number: int) -> None:
        """Have the strategy aggregate the evaluation, if all of its calls have ended."""
        evaluation, screen = self._evaluation, self._exchange.screen
        if not evaluation or evaluation.unsent or len(self._calls) > len(self._training):
            return
        self._evaluation, replies = None, evaluation.replies()
        messages = [draft.message() for draft in evaluation.drafts.values()]
        if screen:
            screen.sent(messages)
            screen.received(replies)
            replies = screen.replace_unusable(replies, is_training=False)
        self._adapter.aggregate_evaluate(evaluation.round, messages, replies)
        self._tracker.statistics.evaluated_round = self._tracker.number - number + evaluation.round
        if phases.checkpointer:
            phases.checkpointer.amend(evaluation.round)

    # Calls

    def _configure(self, phase: Phase, number: int) -> list[Draft]:
        drafts = Draft.of_all(self._adapter.configure(phase, number))
        if self._adapter.calls_own_proxies:
            refusals.refuse("the strategy calls its clients through proxies of the app's own class")
        return drafts

    def _add(self, draft: Draft, phase: Phase, number: int) -> BufferedCall:
        call = self._calls[draft.client] = BufferedCall(draft, phase, number)
        self._unstarted.append(call)
        if phase == "train":
            self._training.add(draft.client)
        return call

    def _remove(self, client: int) -> BufferedCall:
        self._training.discard(client)
        return self._calls.pop(client)

    def _start_calls(self) -> None:
        unstarted, self._unstarted = self._unstarted, []
        for _, group in groupby(unstarted, key=lambda call: call.round):
            self.collector.start(calls := list(group), self._timeout)
            for call in calls:
                call.is_started = True

    def _timing_of(self, call: BufferedCall) -> object:
        return self.collector.timing_of(call.draft.client) if call.is_started else call.timing

    def _cancel(self, clients: Iterable[int]) -> list[float]:
        """Give up calls, and return how long each had been in flight."""
        calls = [self._remove(client) for client in list(clients)]
        self._unstarted = [call for call in self._unstarted if call.draft.client in self._calls]
        return [self.collector.cancel(c.draft.client) if c.is_started else 0.0 for c in calls]

    def _collect(self) -> None:
        """Wait for the next call to end. It counts as a call of the round in which it does."""
        client, arrival = self.collector.collect()
        call, tracker = self._remove(client), self._tracker
        if not arrival or arrival.is_cut_off:
            self._report_late(call, self._timeout or 0.0)
            return
        where, reply = (tracker.number, client, call.draft.message_type), arrival.reply
        has_failed = bool(fault_in(client, reply))
        self._tracker.statistics.asked[call.phase].add(client)
        if arrival.lost:
            tracker.failed(*where, arrival.lost)
        tracker.answered(*where, usable=not has_failed, size_bytes=wire_size(reply))
        if call.phase == "train":
            self._buffer.add(call, arrival, has_failed=has_failed)
        elif self._evaluation:
            self._evaluation.add(client, reply)

    def _report_late(self, call: BufferedCall, seconds: float) -> None:
        self._tracker.statistics.asked[call.phase].add(client := call.draft.client)
        self._tracker.cut_off(self._tracker.number, client, call.draft.message_type)
        if call.phase == "train":
            self._buffer.add_late(client, seconds)
