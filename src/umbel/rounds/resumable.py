"""`umbel.resumable`, which gives a custom loop checkpoints and failover."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

from umbel.flower.app.modules import is_own_module

if TYPE_CHECKING:
    from flwr.app import Context

engines: list[Callable[["Context", FrameType | None, int, bool], Iterator[int]]] = []
"""Holds the way into the round loop, in a process in which Umbel runs a ServerApp."""


class _Rounds:
    """The rounds of one loop, with a length for a progress bar."""

    def __init__(self, run: Callable[[bool], Iterator[int]], count: int) -> None:
        self._run = run
        self._count = count

    def __iter__(self) -> Iterator[int]:
        """An iterator that the app has put around this one would begin anew after a resume."""
        caller = sys._getframe(1)
        is_for_statement = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "GET_ITER"
        return self._run(is_own_module(caller.f_globals.get("__name__")) and not is_for_statement)

    def __len__(self) -> int:
        return self._count


def resumable(context: "Context", rounds: int) -> Iterable[int]:
    """Give a ServerApp's own loop checkpoints and failover. Use it for `range(1, rounds + 1)`.

    Each round is committed when the next is asked for. After a resume or a failover, the app runs
    from its beginning, and this restores its state and skips the committed rounds. Keep what must
    last in `context.state`. Where Umbel does not run the app, this is that plain `range`.

    Args:
        context: The one that the ServerApp's main function was given.
        rounds: How many rounds there are in all.
    """
    numbers, caller = range(1, rounds + 1), sys._getframe().f_back
    if not engines:
        return numbers
    return _Rounds(
        lambda wrapped: engines[-1](context, caller, len(numbers), wrapped), len(numbers)
    )
