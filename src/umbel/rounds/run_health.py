"""Finds out whether a whole run has been in vain, because no training ever succeeded."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from umbel.units import format_count

_AGGREGATION = "aggregation"


class RunHealth:
    """Counts over all rounds of a run. Calls are counted by their `category` of message."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._replies: Counter[str] = Counter()
        """The calls that their client has answered without an error."""
        self._rejections: Counter[str] = Counter()
        """Those of the replies that were late, lost or screened out."""
        self._late_training_calls = 0
        self._round_successes: set[bool] = set()
        """For each round with training, whether it gave a model."""
        self._last_causes: dict[str, str] = {}
        """Why the last call of each category failed, and why the last aggregation did."""

    @property
    def has_sent_training(self) -> bool:
        """Whether any round that has ended has asked a client to train."""
        return bool(self._round_successes)

    def add_call(self, kind: str, *, has_reply: bool) -> None:
        """Count a call that has ended."""
        self._calls[kind] += 1
        self._replies[kind] += has_reply

    def add_rejection(self, kind: str) -> None:
        """Count a reply that the strategy does not get."""
        self._rejections[kind] += 1

    def add_late_call(self, kind: str) -> None:
        """Count a call that missed its round's deadline."""
        self._late_training_calls += kind == "train"

    def add_failure(self, kind: str, reason: str) -> None:
        """Remember why a call failed."""
        self._last_causes[kind] = reason

    def add_training_round(self, *, has_replies: bool, aggregation_failure: str | None) -> None:
        """Count a round that asked clients to train."""
        self._round_successes.add(has_replies and not aggregation_failure)
        if has_replies and aggregation_failure:
            self._last_causes[_AGGREGATION] = aggregation_failure

    def total_failure(self, round_count: int) -> str | None:
        """The error message if nothing was trained or, without training, nothing was answered."""
        kinds = ["train"] if "train" in self._calls else list(self._calls)
        rounds = "round 1" if round_count == 1 else f"rounds 1 to {round_count:,}"
        cause = next((f". In the last, {c}" for k in kinds if (c := self._last_causes.get(k))), "")
        usable = self._usable()
        if kinds and not any(usable[kind] for kind in kinds):
            calls = format_count(sum(self._calls[kind] for kind in kinds), "call")
            purpose = " to train" if kinds == ["train"] else ""
            late = (
                f"; {self._late_training_calls:,} came after --deadline or the timeout of "
                "Strategy.start"
                if self._late_training_calls
                else ""
            )
            where = f" in {rounds}" if round_count else ""
            return (
                f"every client failed: no reply to {calls}{purpose} was usable{where}{late}{cause}"
            )
        if self._round_successes != {False}:
            return None
        if aggregation_failure := self._last_causes.get(_AGGREGATION):
            return f"nothing was trained in {rounds}. In the last, {aggregation_failure}"
        # Under SecAgg+, the exchange of keys counts as training too, and may have succeeded.
        return f"every client failed: none came to the end of its training in {rounds}{cause}"

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {
            "calls": self._calls,
            "usable": self._usable(),
            "had_survivors": self._round_successes,
            "last_causes": self._last_causes,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self._calls, self._replies, self._rejections = state["calls"], state["usable"], Counter()
        self._round_successes = state["had_survivors"]
        self._last_causes = state.get("last_causes", {})  # optional in format 1

    def _usable(self) -> Counter[str]:
        return self._replies - self._rejections
