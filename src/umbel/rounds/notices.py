"""Tells the user of what happens in a run, without saying anything twice."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from umbel.runs.events import Notice
from umbel.units import format_some

_MAX_NOTICES_A_PROBLEM = 10


class Notifier:
    """Reports notices, each with the `number` of its round. Thread-safe."""

    def __init__(self, report: Callable[[Any], None]) -> None:
        self.number = 0
        """The present round, or else the last."""
        self._report = report
        self._lock = threading.RLock()
        self._topics: set[Hashable] = set()
        self._named: dict[str, list[set[int]]] = defaultdict(list)

    def notify(self, text: str, *, topic: Hashable = None, is_warning: bool = True) -> None:
        """Tell the user something, once in a run for each topic, which by default is the text."""
        if self._is_first(topic or text):
            self._report(Notice(round=self.number, text=text, is_warning=is_warning))

    def name_clients(
        self, clients: Sequence[int], problem: str, *, is_warning: bool = True
    ) -> None:
        """Tell the user that these clients have a problem. Each is named once for each problem."""
        with self._lock:
            named = self._named[problem]
            new = set(clients).difference(*named)
            if not new or len(named) == _MAX_NOTICES_A_PROBLEM:
                return
            named.append(new)
        who = f"{'client' if len(new) == 1 else 'clients'} {format_some(sorted(new))}"
        self.notify(f"{who} {problem}", is_warning=is_warning)

    def _is_first(self, topic: Hashable) -> bool:
        with self._lock:
            is_first = topic not in self._topics
            self._topics.add(topic)
        return is_first
