"""The rules by which a run may go on with more rounds, in the simulator and on a cluster."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from umbel.units import format_count, format_some

ENDS_EARLY = "the app then ends before its last loop"


class ExtensionRefusal(NamedTuple):
    """Why a run is not extended."""

    reason: str
    can_force: bool = False
    """Whether Umbel merely cannot rule out a difference, so that --force may overrule it."""


class LoopChange(NamedTuple):
    """How one of the app's loops begins under the new run config, beside its last checkpoint."""

    call: int
    is_last: bool
    rounds: int
    rounds_before: int | None
    """How many rounds the loop had asked for, or None if its checkpoint does not say."""
    rounds_done: int
    conflicts: Sequence[str]
    """The names of the saved values that now begin otherwise, and cannot be adapted."""

    def refusal(self, *, is_forced: bool, accepted_rounds: int = 0) -> ExtensionRefusal | None:
        """Refuse unless the last loop alone asks for more rounds, and more than were accepted."""
        if (before := self.rounds_before) is None:
            if not is_forced:
                reason = "its checkpoints are too old to say how many rounds the app had asked for"
                return ExtensionRefusal(reason, can_force=True)
            before = self.rounds_done if self.is_last else self.rounds
        asked = format_count(self.rounds, "round")
        if self.is_last and self.rounds <= max(before, accepted_rounds):
            return ExtensionRefusal(f"the app's loop then asks for {asked}, which is no more")
        if not self.is_last and self.rounds != before:
            return ExtensionRefusal(
                f"that gives the app's loop {self.call} {asked} too, and a later loop has begun"
            )
        if self.conflicts and not is_forced:
            reason = (
                f"the app then begins with another value in {format_some(self.conflicts)}, so the "
                "rounds may depend on their number, as with a schedule"
            )
            return ExtensionRefusal(reason, can_force=True)
        return None


def may_ask_for_more_rounds(before: Mapping[str, object], after: Mapping[str, object]) -> bool:
    """Whether one key of a run config has changed, in a way that could ask for more rounds.

    With two keys, the second could change rounds that are not checked.
    """
    values = [(before.get(key), after.get(key)) for key in {*before, *after}]
    changes = [(old, new) for old, new in values if old != new]
    if len(changes) != 1:
        return False
    old, new = changes[0]
    if isinstance(old, int | float) and isinstance(new, int | float):
        return not isinstance(new, bool) and new > old and (new - old) % 1 == 0
    return True
