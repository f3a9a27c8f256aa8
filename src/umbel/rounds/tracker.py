"""Keeps the account of the present round, also for apps that run a loop of their own."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from flwr.app import Message

from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault
from umbel.flower.codec.content import size_of
from umbel.rounds.network import Network
from umbel.rounds.statistics import RoundStatistics, Sending, category
from umbel.runs.events import Failure, Notice, Progress, Replay, Round
from umbel.units import format_count, format_some

_MAX_NOTICES_A_PROBLEM = 10
_AGGREGATION = "aggregation"


class RoundTracker:
    """Numbers the rounds, and reports each as it ends. Safe to call from any thread.

    Umbel's loop says where a round begins and ends. Outside it, a new `group_id` begins a round,
    and so does any send without one, unless it only evaluates or follows training with a query.
    """

    def __init__(self, report: Callable[[Any], None], network: Network | None = None) -> None:
        self.number = 0
        """The present round, or else the last."""
        self.has_looped = False
        self.fatal_error: BaseException | None = None
        """Why no more calls will end. Nothing is committed after that, whatever the app catches."""
        self._report = report
        self._network = network or Network(0)
        self._lock = threading.RLock()
        self._tally: RoundStatistics | None = None
        self._expected: int | None = None
        self._loose_turns: Counter[tuple[int, str]] = Counter()
        self._calls: Counter[str] = Counter()
        self._usable: Counter[str] = Counter()
        self._late_calls = 0
        self._had_survivors: set[bool] = set()
        """For each round with training, whether any came of it."""
        self._last_causes: dict[str, str] = {}
        """For each category of call, and for the aggregation, why it has last been in vain."""
        self._topics: set[Hashable] = set()
        self._named: dict[str, list[set[int]]] = defaultdict(list)

    @property
    def is_looping(self) -> bool:
        """Whether a round of Umbel's loop is going on."""
        return bool(self._tally and self._tally.looped)

    @property
    def has_sent_training(self) -> bool:
        """Whether any round that has ended has asked a client to train."""
        return bool(self._had_survivors)

    def is_own_training(self, batch: Sequence[Sending]) -> bool:
        """Whether these messages train in an app that has not used Umbel's loop."""
        return not self.has_looped and any(category(s.message_type) == "train" for s in batch)

    def total_failure(self) -> str | None:
        """Say so if nothing was trained, or, in a run without training, nothing answered at all."""
        names = ["train"] if "train" in self._calls else list(self._calls)
        rounds = "round 1" if self.number == 1 else f"rounds 1 to {self.number:,}"
        cause = next((f". In the last, {c}" for n in names if (c := self._last_causes.get(n))), "")
        if names and not any(self._usable[name] for name in names):
            calls = format_count(sum(self._calls[name] for name in names), "call")
            purpose = " to train" if names == ["train"] else ""
            late = (
                f"; {self._late_calls:,} came after --deadline or the timeout of Strategy.start"
                if self._late_calls
                else ""
            )
            where = f" in {rounds}" if self.number else ""
            return (
                f"every client failed: no reply to {calls}{purpose} was usable{where}{late}{cause}"
            )
        if self._had_survivors != {False}:
            return None
        if void := self._last_causes.get(_AGGREGATION):
            return f"nothing was trained in {rounds}. In the last, {void}"
        # Under SecAgg+, the exchange of keys is training too.
        return f"every client failed: none came to the end of its training in {rounds}{cause}"

    def raise_if_aborted(self) -> None:
        """Keep a round that may lack replies from being taken for a whole one."""
        if self.fatal_error:
            raise self.fatal_error

    def expect(self, rounds: int) -> None:
        """Note that this many more rounds are to come."""
        self._expected = self.number + rounds

    @contextmanager
    def round(self, commit: Callable[[Round], None] | None = None) -> Iterator[None]:
        """One round of Umbel's loop. It is reported only once `commit` has taken it."""
        if not self.is_looping:  # else it was restored in its middle
            self._begin(looped=True)
        try:
            yield
        except BaseException:
            self._tally = None
            raise
        self.finish(commit)

    def finish(self, commit: Callable[[Round], None] | None = None) -> None:
        """End the present round, if there is one."""
        with self._lock:
            tally, self._tally = self._tally, None
            if tally:
                self.raise_if_aborted()
                if "train" in tally.asked:
                    self._judge_training(tally)
                self._network.end_round()
                finished = tally.summary(self._network)
                if commit:
                    commit(finished)
                self._report(finished)

    def replay(self, rounds: Sequence[Round]) -> None:
        """Report the rounds that a checkpoint has brought back."""
        self.finish()
        self.has_looped = True
        self._report(Replay(tuple(rounds)))

    def sent(self, batch: Sequence[Sending]) -> tuple[int, list[tuple[int, str, int, int]]]:
        """Account for messages that are sent together.

        Returns their round, and for each a key to seed its call with: its client, its type, the
        round, and its turn in it. A round that is only guessed could depend on the order of the
        app's threads, so there the key has 0 and the turn in the whole run.
        """
        with self._lock:
            if self._begins_round(batch):
                self._begin(group=batch[0].group)
            tally = self._tally
            stated = tally if tally and (tally.looped or tally.group) else None
            turns = stated.turns if stated else self._loose_turns
            keys = []
            for client, message_type, _, size_bytes in batch:
                turns[client, message_type] += 1
                turn = turns[client, message_type]
                keys.append((client, message_type, stated.number if stated else 0, turn))
                if tally:
                    tally.asked[category(message_type)].add(client)
                    tally.sent += 1
                    tally.download_bytes += size_bytes
            return (tally.number if tally else 0), keys

    def answered(
        self, number: int, client: int, message_type: str, *, usable: bool, size_bytes: int = 0
    ) -> None:
        """Account for the end of a call. In a round, a client's last one counts."""
        with self._lock:
            self._calls[category(message_type)] += 1
            self._usable[category(message_type)] += usable
            if (tally := self._tally) and tally.number == number:
                tally.answered += 1
                tally.upload_bytes += size_bytes
                failed = tally.failed[category(message_type)]
                (failed.discard if usable else failed.add)(client)

    def dropped(self, reply: Message, fault: Fault | None, *, has_arrived: bool) -> None:
        """Take back a reply that the strategy will not get: for this fault, or else as late."""
        client, message_type = client_of(reply.metadata.src_node_id), reply.metadata.message_type
        is_unseen = not has_arrived and reply.has_content()
        self._take_back(client, message_type, fault, size_of(reply.content) if is_unseen else 0)

    def screened(self, client: int, message_type: str, fault: Fault) -> None:
        """Take back a reply that Flower's aggregation will not get."""
        self._take_back(client, message_type, fault, 0)

    def failed_in_training(self) -> set[int]:
        """The clients that have given no usable update in the present round."""
        return set(self._tally.failed["train"]) if self._tally else set()

    def aggregated(self, failure: str | None) -> None:
        """Note that Flower's code has made a model of the round's training, or else why not."""
        if self._tally:
            self._tally.aggregations.append(failure)

    def discarded(self, cause: str) -> None:
        """Note that the round's training gave no model after all."""
        if self._tally:
            self._tally.aggregations = [cause]

    def _judge_training(self, tally: RoundStatistics) -> None:
        has_replies = tally.failed["train"] < tally.asked["train"]
        is_void = bool(tally.aggregations) and all(tally.aggregations)
        self._had_survivors.add(has_replies and not is_void)
        if has_replies and is_void:
            cause = self._last_causes[_AGGREGATION] = str(tally.aggregations[-1])
            self.notify(f"round {tally.number} leaves the model as it was: {cause}", topic=cause)

    def _take_back(
        self, client: int, message_type: str, fault: Fault | None, unseen_bytes: int
    ) -> None:
        name = category(message_type)
        with self._lock:
            if not (tally := self._tally) or client in tally.failed[name]:
                return
            self._usable[name] -= 1
            tally.failed[name].add(client)
            tally.upload_bytes -= unseen_bytes
            if not fault:
                tally.late[name].add(client)
                self._late_calls += name == "train"
                return
        self.failed(tally.number, client, message_type, fault)
        if fault.cause == "screened":
            self.notify(
                "if the app means to send such replies, give --no-screening", is_warning=False
            )

    def failed(
        self, number: int, client: int, message_type: str, fault: Fault, *, retried: bool = False
    ) -> None:
        """Report a call that went wrong. A traceback goes with the first from each place."""
        self._last_causes[category(message_type)] = fault.reason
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

    def moved(self, size_bytes: int) -> None:
        """Account for what the aggregator sent to its successor."""
        if self._tally:
            self._tally.download_bytes += size_bytes

    def waited(self, client: int, seconds: float) -> None:
        """Note whose answer ended the training, and after how long."""
        if self._tally:
            self._tally.straggler, self._tally.straggler_seconds = client, round(seconds, 9)

    def measured(self, source: str, metrics: object) -> None:
        """Add metrics to the present round. Flower lets an app return anything as such."""
        with self._lock:
            if self._tally and isinstance(metrics, Mapping) and metrics:
                self._tally.measured(source, metrics)

    def notify(self, text: str, *, topic: Hashable = None, is_warning: bool = True) -> None:
        """Tell the user something, once in a run for each topic, which by default is the text."""
        if self._is_first(topic or text):
            self._report(Notice(round=self.number, text=text, is_warning=is_warning))

    def name_clients(
        self, clients: Sequence[int], problem: str, *, is_warning: bool = True
    ) -> None:
        """Tell the user that these clients, unless they have been named for it, have a problem."""
        with self._lock:
            named = self._named[problem]
            new = set(clients).difference(*named)
            if not new or len(named) == _MAX_NOTICES_A_PROBLEM:
                return
            named.append(new)
        who = f"{'client' if len(new) == 1 else 'clients'} {format_some(sorted(new))}"
        self.notify(f"{who} {problem}", is_warning=is_warning)

    def progress(self, workers: int) -> Progress | None:
        """How far the present round is."""
        if not (tally := self._tally):
            return None
        return Progress(
            round=tally.number,
            rounds=self._expected,
            sent=tally.sent,
            answered=min(tally.answered, tally.sent),
            workers=workers,
        )

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        tally = self._tally
        return {
            "number": self.number,
            "calls": self._calls,
            "usable": self._usable,
            "had_survivors": self._had_survivors,
            "last_causes": self._last_causes,
            "open_round": tally and tally.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self.number, self._had_survivors = state["number"], state["had_survivors"]
        self._calls, self._usable = state["calls"], state["usable"]
        self._last_causes = state.get("last_causes", {})
        if fields := state["open_round"]:
            self._tally = RoundStatistics(self.number, looped=True, **fields)

    def _is_first(self, topic: Hashable) -> bool:
        with self._lock:
            is_first = topic not in self._topics
            self._topics.add(topic)
        return is_first

    def _begin(self, *, group: str = "", looped: bool = False) -> None:
        with self._lock:
            self.finish()
            self.number += 1
            self.has_looped |= looped
            self._tally = RoundStatistics(self.number, self._network.now, group, looped)

    def _begins_round(self, batch: Sequence[Sending]) -> bool:
        tally, group = self._tally, batch[0].group
        categories = {category(sending.message_type) for sending in batch}
        if (tally and tally.looped) or not categories & {"train", "evaluate", "query"}:
            return False  # the legacy API's requests for parameters and properties are no round
        if tally is None:
            return True
        if group:
            return group != tally.group
        return "train" in categories or ("query" in categories and "train" not in tally.asked)
