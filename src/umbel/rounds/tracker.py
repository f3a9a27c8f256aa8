"""Keeps the account of the present round, also for apps that run a loop of their own."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.runs.events import Metrics, Progress, Round


class Sending(NamedTuple):
    """The parts of a message that tell which round it belongs to."""

    client: int
    message_type: str
    group: str


@dataclass(slots=True)
class _Tally:
    number: int
    group: str = ""
    looped: bool = False
    began: float = field(default_factory=time.monotonic)
    asked: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    failed: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    metrics: dict[str, Metrics] = field(default_factory=dict)
    turns: Counter[tuple[int, str]] = field(default_factory=Counter)
    sent: int = 0
    answered: int = 0

    def summary(self) -> Round:
        categories = ["train"] if "train" in self.asked else list(self.asked)
        return Round(
            round=self.number,
            clients=tuple(sorted({c for name in categories for c in self.asked[name]})),
            failed=len({c for name in categories for c in self.failed[name]}),
            failed_evaluations=len(self.failed["evaluate"]),
            wall_seconds=time.monotonic() - self.began,
            metrics=self.metrics,
        )


class RoundTracker:
    """Numbers the rounds, and reports each as it ends. Safe to call from any thread.

    Umbel's loop says where a round begins and ends. Outside it, a new `group_id` begins a round,
    and so does any send without one, unless it only evaluates or follows training with a query.
    """

    def __init__(self, report: Callable[[Round], None]) -> None:
        self._report = report
        self._lock = threading.RLock()
        self._tally: _Tally | None = None
        self._number = 0
        self._expected: int | None = None
        self._loose_turns: Counter[tuple[int, str]] = Counter()
        self._had_survivors: set[bool] = set()

    @property
    def trained_in_vain(self) -> bool:
        """Whether there was training, and in each round of it every client failed."""
        return self._had_survivors == {False}

    def expect(self, rounds: int) -> None:
        """Note that this many more rounds are to come."""
        self._expected = self._number + rounds

    @contextmanager
    def round(self) -> Iterator[None]:
        """One round of Umbel's loop."""
        self._begin(looped=True)
        try:
            yield
        except BaseException:
            self._tally = None
            raise
        self.finish()

    def finish(self) -> None:
        """End the present round, if there is one."""
        with self._lock:
            tally, self._tally = self._tally, None
            if tally:
                if "train" in tally.asked:
                    self._had_survivors.add(tally.failed["train"] < tally.asked["train"])
                self._report(tally.summary())

    def sent(self, batch: Sequence[Sending]) -> tuple[int, list[tuple[int, int]]]:
        """Account for messages that are sent together.

        Returns their round, and for each a key that no other message of its type to its client
        shares: the round, and its turn in it. A round that is only guessed could depend on the
        order of the app's threads, so there the key is 0 and the turn in the whole run.
        """
        with self._lock:
            if self._begins_round(batch):
                self._begin(group=batch[0].group)
            tally = self._tally
            stated = tally if tally and (tally.looped or tally.group) else None
            turns = stated.turns if stated else self._loose_turns
            keys = []
            for client, message_type, _ in batch:
                turns[client, message_type] += 1
                keys.append((stated.number if stated else 0, turns[client, message_type]))
                if tally:
                    tally.asked[_category(message_type)].add(client)
                    tally.sent += 1
            return (tally.number if tally else 0), keys

    def answered(self, number: int, client: int, message_type: str, *, usable: bool) -> None:
        """Account for the end of a call, if its round is still open. A client's last one counts."""
        with self._lock:
            if (tally := self._tally) and tally.number == number:
                tally.answered += 1
                failed = tally.failed[_category(message_type)]
                (failed.discard if usable else failed.add)(client)

    def measured(self, source: str, metrics: object) -> None:
        """Add metrics to the present round. Flower lets an app return anything as such."""
        with self._lock:
            if self._tally and isinstance(metrics, Mapping) and metrics:
                plain = {str(name): _plain(value) for name, value in metrics.items()}
                self._tally.metrics.setdefault(source, {}).update(plain)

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

    def _begin(self, *, group: str = "", looped: bool = False) -> None:
        with self._lock:
            self.finish()
            self._number += 1
            self._tally = _Tally(self._number, group, looped)

    def _begins_round(self, batch: Sequence[Sending]) -> bool:
        tally, group = self._tally, batch[0].group
        categories = {_category(sending.message_type) for sending in batch}
        if (tally and tally.looped) or not categories & {"train", "evaluate", "query"}:
            return False  # the legacy API's requests for parameters and properties are no round
        if tally is None:
            return True
        if group:
            return group != tally.group
        return "train" in categories or ("query" in categories and "train" not in tally.asked)


def _category(message_type: str) -> str:
    return message_type.partition(".")[0]


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # numpy's and PyTorch's numbers and arrays
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (bool, int, float, str) else str(value)
