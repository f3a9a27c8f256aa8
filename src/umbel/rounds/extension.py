"""Compares how a loop begins under a new run config with how it had begun."""

from collections.abc import Mapping

from umbel.flower.codec.initial_state import recorded_rounds
from umbel.runs.blobs import Blobs
from umbel.runs.borrowing import read_state
from umbel.runs.checkpoints import Head, LoopStart, Position
from umbel.runs.extension import LoopChange


def loop_change(
    call: int, start: LoopStart, blobs: Blobs, heads: Mapping[Position, Head], last: Position
) -> LoopChange:
    """Compare a loop's start with its newest checkpoint, up to the run's `last`."""
    change = LoopChange(call, call == last.call, start.rounds, 0, 0, ())
    if not (positions := [p for p in heads if p.call == call and p <= last]):
        return change
    head = heads[max(positions)]
    state = read_state(blobs, head.state, head.lenders)
    before = recorded_rounds(state)
    conflicts = [] if before is None else start.conflicts(state)
    return change._replace(
        rounds_before=before, rounds_done=max(positions).round, conflicts=conflicts
    )
