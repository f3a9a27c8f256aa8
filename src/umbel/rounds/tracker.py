"""Numbers the rounds, records what happens in each, and reports it as events."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from flwr.app import Message

from umbel.errors import UmbelError
from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault
from umbel.flower.codec.content import sizes_of
from umbel.rounds.network import Arrival, Network
from umbel.rounds.notices import Notifier
from umbel.rounds.own_metrics import OwnMetrics
from umbel.rounds.residuals import ResidualGenerations
from umbel.rounds.run_health import RunHealth
from umbel.rounds.statistics import RoundStatistics, category, plain_metrics
from umbel.runs.events import Failure, Progress, Replay, Round
from umbel.selection.history import TrainingOutcome

CallKey = tuple[int, str, int, int]
"""Names a call within a run: its client, its message type, its round, and its turn in that."""

buffered_keys: ContextVar[Sequence[CallKey]] = ContextVar("buffered_keys", default=())
"""Set while buffered calls are sent. They keep their keys when a later process sends them again."""


class RoundTracker(Notifier):
    """Is told what happens, first by the transport and then by the round loop. Thread-safe.

    Umbel's loop says where a round begins and ends. Outside it, a new `group_id` begins a round.
    Without one, a round lasts until the app has had replies and then repeats one of its steps.
    """

    def __init__(self, report: Callable[[Any], None], network: Network | None = None) -> None:
        super().__init__(report)
        self.has_looped = False
        """Whether Umbel's loop has run any round."""
        self.is_in_custom_phase = False
        """Whether the app's own code makes the messages now, within a round of Umbel's loop."""
        self.health = RunHealth()
        self.own_metrics = OwnMetrics()
        self.residuals = ResidualGenerations()
        self.fatal_error: BaseException | None = None
        """Why no more calls will end. Nothing is committed after that, whatever the app catches."""
        self.on_round: Callable[[Round], object] = id
        """Is given each round that has ended or has been restored, in order."""
        self.can_compress: Callable[[Message], bool] | None = None
        """Says whether `--compress` would be accepted for a message to train."""
        self._network = network or Network(0)
        self._round: RoundStatistics | None = None
        self._left_round: Round | None = None
        """A round that the app has left by an exception. It counts only if the app goes on."""
        self._left_round_has_model = False
        self._last_expected_round: int | None = None
        self._bytes_between_rounds = [0, 0]
        """What has been sent and received outside any round. It counts towards the next."""
        self._turns_in_run: Counter[tuple[int, str]] = Counter()

    # Rounds

    @property
    def is_looping(self) -> bool:
        """Whether a round of Umbel's loop is going on."""
        return bool(self._round and self._round.looped)

    @property
    def statistics(self) -> RoundStatistics:
        """The figures of the round that is going on."""
        assert self._round is not None
        return self._round

    def total_failure(self) -> str | None:
        """The error message if no training has succeeded so far."""
        return self.health.total_failure(self.number)

    def raise_if_aborted(self) -> None:
        """Raise the `fatal_error`, so that a round that may lack replies is not taken as whole."""
        if self.fatal_error:
            raise self.fatal_error

    def expect(self, rounds: int) -> None:
        """Record that this many more rounds are to come."""
        self._last_expected_round = self.number + rounds

    @contextmanager
    def round(self, commit: Callable[[Round], None] | None = None) -> Iterator[None]:
        """One round of Umbel's loop. It is reported only after `commit` has saved it."""
        if not self.is_looping:  # else a checkpoint from its middle has been restored
            self._begin(looped=True)
        statistics = self._round
        try:
            yield
        except BaseException as error:
            if statistics and statistics is self._round:
                is_apps = not isinstance(error, UmbelError | KeyboardInterrupt)
                self._left_round = self._close(statistics) if is_apps and statistics.asked else None
                self._round, self._left_round_has_model = None, None in statistics.aggregations
            raise
        self.finish(commit)

    def finish(self, commit: Callable[[Round], None] | None = None) -> None:
        """End the present round, if there is one."""
        with self._lock:
            self.report_left_round()
            if statistics := self._round:
                self._round = None
                self.raise_if_aborted()
                finished = self._close(statistics)
                if commit:
                    commit(finished)
                self.on_round(finished)
                self._report(finished)

    def report_left_round(self, *, only_if_trained: bool = False) -> None:
        """Report the round that the app has left early, if there is one. It has no checkpoint."""
        if (finished := self._left_round) and (self._left_round_has_model or not only_if_trained):
            self._left_round = None
            self.raise_if_aborted()
            self.on_round(finished)
            self._report(finished)

    def replay(self, rounds: Sequence[Round]) -> None:
        """Report the rounds that have been restored from a checkpoint."""
        self.has_looped = True
        for finished in rounds:
            self.on_round(finished)
        self._report(Replay(tuple(rounds)))

    def progress(self, workers: int) -> Progress | None:
        """How far the present round is."""
        if not (statistics := self._round):
            return None
        return Progress(
            round=statistics.number,
            rounds=self._last_expected_round,
            sent=statistics.sent,
            answered=min(statistics.answered, statistics.sent),
            workers=workers,
        )

    # What the transport reports

    def sent(self, messages: Sequence[Message]) -> tuple[int, list[CallKey]]:
        """Record messages that are sent together. Returns their round, and a key for each.

        A call is seeded with its key. A round whose start is only inferred could depend on the
        order of the app's threads, so there the key has round 0 and the turn in the whole run.
        """
        size_bytes = sum(sizes_of(messages))
        check = self.can_compress
        trains = [m for m in messages[:1] if category(m.metadata.message_type) == "train"]
        waits = {"can_compress": check(trains[0])} if check and trains else {}
        with self._lock:
            if self._round and (given := buffered_keys.get()):
                self._round.waits |= waits
                return self._round.add_buffered(given[0][2], len(given), size_bytes), list(given)
            if self._begins_round(messages):
                self._begin(group=messages[0].metadata.group_id)
            statistics = self._round
            stated = statistics if statistics and (statistics.looped or statistics.group) else None
            turns, number = (stated.turns, stated.number) if stated else (self._turns_in_run, 0)
            keys = []
            for metadata in (message.metadata for message in messages):
                client, message_type = client_of(metadata.dst_node_id), metadata.message_type
                turns[client, message_type] += 1
                keys.append((client, message_type, number, turns[client, message_type]))
                if statistics:
                    statistics.asked[category(message_type)].add(client)
                    statistics.awaited[category(message_type)].add(client)
                    statistics.steps.setdefault(message_type, "train" in statistics.asked)
            if statistics:
                statistics.sent += len(messages)
                statistics.waits |= waits
                statistics.download_bytes += size_bytes
            else:
                self._bytes_between_rounds[0] += size_bytes
            return (statistics.number if statistics else 0), keys

    def call_ended(self, number: int) -> None:
        """Count a call of round `number` for the progress. Its reply may not have arrived yet."""
        with self._lock:
            if (statistics := self._round) and statistics.number == number:
                statistics.answered += 1

    def answered(
        self, number: int, client: int, message_type: str, *, usable: bool, size_bytes: int = 0
    ) -> None:
        """Record the reply to a call of round `number`. Its bytes count where they arrive."""
        with self._lock:
            kind = category(message_type)
            self.health.add_call(kind, has_reply=usable)
            if not (statistics := self._round):
                self._bytes_between_rounds[1] += size_bytes
                return
            statistics.has_replies = True
            if statistics.number == number:
                statistics.add_reply(kind, client, size_bytes, is_usable=usable)
            else:
                statistics.upload_bytes += size_bytes
                statistics.carried_over[kind].update([client] if usable else [])

    def cut_off(self, number: int, client: int, message_type: str) -> None:
        """Record a call that was still running when its round stopped waiting."""
        with self._lock:
            self.answered(number, client, message_type, usable=False)
            self._mark_late(client, category(message_type))

    def failed(
        self, number: int, client: int, message_type: str, fault: Fault, *, retried: bool = False
    ) -> None:
        """Report an attempt that went wrong. Only the first from each place has its traceback."""
        self.health.add_failure(category(message_type), fault.reason)
        is_new = not retried and bool(fault.place) and self._is_first(("place", fault.place))
        self._report(
            Failure(
                round=number,
                client=client,
                message_type=message_type,
                cause=fault.cause,
                reason=fault.reason,
                traceback=fault.traceback if is_new else None,
                retried=retried,
            )
        )

    # What the round loop and screening report

    def dropped(self, reply: Message, fault: Fault | None, *, has_arrived: bool) -> None:
        """Record that the strategy does not get a reply: for this fault, or else for being late."""
        client, message_type = client_of(reply.metadata.src_node_id), reply.metadata.message_type
        self._reject(client, message_type, fault, has_arrived=has_arrived)

    def screened(self, client: int, message_type: str, fault: Fault) -> None:
        """Record that Flower's aggregation does not get a client's reply."""
        self._reject(client, message_type, fault, has_arrived=True)

    def own_training(self) -> list[TrainingOutcome]:
        """How each client has trained in the present round, in the calls that the app has made."""
        if not (statistics := self._round):
            return []
        failed, late = statistics.failed["train"], statistics.late["train"]
        return [
            TrainingOutcome(client, seconds, client not in failed, client in late)
            for client, seconds in statistics.own_training_seconds.items()
        ]

    def failed_in_training(self) -> set[int]:
        """The clients that have given no usable update in the present round."""
        return set(self._round.failed["train"]) if self._round else set()

    def aggregated(self, failure: str | None) -> None:
        """Record that Flower has made a model of the round's training, or else why it has not."""
        if self._round:
            self._round.aggregations.append(failure)

    def discarded(self, cause: str) -> None:
        """Record that the round's training gave no model, whatever was aggregated before."""
        if self._round:
            self._round.aggregations = [cause]

    def moved(self, size_bytes: int) -> None:
        """Record what the aggregator has sent to its successor."""
        if self._round:
            self._round.download_bytes += size_bytes

    def waited(self, client: int, seconds: float) -> None:
        """Record whose reply ended the round's training, and after how long."""
        if self._round:
            self._round.straggler, self._round.straggler_seconds = client, round(seconds, 9)

    def waited_for(self, arrivals: Sequence[Arrival]) -> None:
        """Record the times of the training replies that the app has waited for by itself."""
        if statistics := self._round:
            for arrival in arrivals:
                statistics.own_training_seconds[arrival.client] += arrival.seconds
        seconds = max((arrival.seconds for arrival in arrivals), default=0.0)
        last = [arrival for arrival in arrivals if arrival.seconds == seconds]
        if seconds and len(last) == 1 and not last[0].is_cut_off:
            self.waited(last[0].client, seconds)

    def measured(self, source: str, metrics: object) -> None:
        """Add metrics to the present round. Flower lets an app return anything as its metrics."""
        with self._lock:
            if self._round:
                self._round.is_measured = True
                if isinstance(metrics, Mapping) and metrics:
                    self._round.measured(source, metrics)

    def measured_initially(self, metrics: object) -> None:
        """Record the server's metrics of round 0."""
        self.own_metrics.report_initial(metrics)

    # Checkpoints

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        open_round = self._round and self._round.state()
        parts = self.health.state() | self.residuals.state()
        return {"number": self.number, **parts, "open_round": open_round}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self.number = state["number"]
        self._bytes_between_rounds = [0, 0]
        self.own_metrics.take_from_state()  # they have been reported
        self.health.restore(state)
        self.residuals.restore(state)
        if fields := state["open_round"]:
            self._round = RoundStatistics(self.number, looped=True, **fields)

    def _begin(self, *, group: str = "", looped: bool = False) -> None:
        with self._lock:
            self.finish()
            before = self.own_metrics.take()  # such as a first evaluation
            initial = {**before.get("server", {}), **self.own_metrics.initial}
            self.number += 1
            self.has_looped |= looped
            self._round = RoundStatistics(self.number, self._network.now, group, looped)
            self._round.initial_metrics = plain_metrics(initial) if self.number == 1 else {}
            self._round.download_bytes, self._round.upload_bytes = self._bytes_between_rounds
            self._bytes_between_rounds = [0, 0]

    def _close(self, statistics: RoundStatistics) -> Round:
        if "train" in statistics.asked:
            self._assess_training(statistics)
        for source, metrics in self.own_metrics.take().items():
            if not statistics.is_measured:
                statistics.measured(source, metrics)
        self._network.end_round()
        return statistics.summary(self._network)

    def _begins_round(self, messages: Sequence[Message]) -> bool:
        present, group = self._round, messages[0].metadata.group_id
        kinds = {category(message.metadata.message_type) for message in messages}
        if (present and present.looped) or not kinds & {"train", "evaluate", "query"}:
            return False  # the legacy API's requests for parameters and properties are no round
        if present is None:
            return True
        if group:
            return group != present.group
        message_types = {message.metadata.message_type for message in messages}
        return present.has_replies and any(map(present.is_opened_by, message_types))

    def _assess_training(self, statistics: RoundStatistics) -> None:
        has_replies = statistics.failed["train"] < statistics.asked["train"]
        attempts = statistics.aggregations
        cause = attempts[-1] if attempts and all(attempts) else None
        self.health.add_training_round(has_replies=has_replies, aggregation_failure=cause)
        if has_replies and cause:
            text = f"round {statistics.number} leaves the model as it was: {cause}"
            self.notify(text, topic=cause)

    def _reject(
        self, client: int, message_type: str, fault: Fault | None, *, has_arrived: bool
    ) -> None:
        kind = category(message_type)
        with self._lock:
            self.residuals.rejected(client, kind, fault)
            if not (statistics := self._round) or client in statistics.failed[kind]:
                return
            statistics.reject_reply(kind, client, has_arrived=has_arrived)
            self.health.add_rejection(kind)
            if not fault:
                self._mark_late(client, kind)
                return
        self.failed(statistics.number, client, message_type, fault)
        if fault.cause == "screened":
            self.notify(
                "if the app means to send such replies, give --no-screening", is_warning=False
            )

    def _mark_late(self, client: int, kind: str) -> None:
        self.health.add_late_call(kind)
        if self._round:
            self._round.late[kind].add(client)
