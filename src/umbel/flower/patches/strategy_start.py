"""Makes `Strategy.start` run Umbel's round loop."""

import functools
from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result, Strategy


def patch_strategy_start(
    loop: Callable[..., Result], on_result: Callable[[ArrayRecord], None]
) -> None:
    """Replace `Strategy.start` with `loop`, and report the final weights to `on_result`.

    `loop` takes the strategy, and then the arguments of `start`. `on_result` also gets the weights
    from a subclass that has a `start` of its own.
    """

    def reporting(start: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(start)
        def start_and_report(*args: Any, **kwargs: Any) -> Result:
            result = start(*args, **kwargs)
            if isinstance(result, Result):
                on_result(result.arrays)
            return result

        return start_and_report

    def init_subclass(cls: Any, /, **kwargs: Any) -> None:
        super(Strategy, cls).__init_subclass__(**kwargs)
        if "start" in vars(cls):  # a strategy with a loop of its own
            cls.start = reporting(cls.start)

    Strategy.start = reporting(loop)  # type: ignore[method-assign]
    Strategy.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment,method-assign]
