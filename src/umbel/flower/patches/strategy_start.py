"""The seam: under Umbel, `Strategy.start` hands over to Umbel's round loop."""

import functools
from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result, Strategy


def patch_strategy_start(loop: Callable[..., Result], keep: Callable[[ArrayRecord], None]) -> None:
    """Replace `Strategy.start` by `loop`, and pass the weights that any `start` returns to `keep`.

    `loop` takes the strategy, and then the arguments of `start`.
    """

    def keeping(start: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(start)
        def start_and_keep(*args: Any, **kwargs: Any) -> Result:
            result = start(*args, **kwargs)
            if isinstance(result, Result):
                keep(result.arrays)
            return result

        return start_and_keep

    def watch_subclass(cls: Any, /, **kwargs: Any) -> None:
        super(Strategy, cls).__init_subclass__(**kwargs)
        if "start" in vars(cls):  # a strategy with a loop of its own
            cls.start = keeping(cls.start)

    Strategy.start = keeping(loop)  # type: ignore[method-assign]
    Strategy.__init_subclass__ = classmethod(watch_subclass)  # type: ignore[assignment,method-assign]
