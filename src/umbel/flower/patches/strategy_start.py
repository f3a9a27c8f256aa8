"""Makes `Strategy.start` run Umbel's round loop, and watches a subclass that has its own."""

import functools
from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result, Strategy

OnMetrics = Callable[[str, object], None]


def patch_strategy_start(
    loop: Callable[..., Result], on_result: Callable[[ArrayRecord], None], on_metrics: OnMetrics
) -> None:
    """Replace `Strategy.start` with `loop`, and report the final weights to `on_result`.

    `loop` takes the strategy, and then the arguments of `start`. Of a subclass with a `start` of
    its own, `on_result` gets the weights too, and `on_metrics` what it aggregates and evaluates.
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
        if "start" in vars(cls):
            cls.start = reporting(_reporting_evaluation(cls.start, on_metrics))
        if cls.start is not Strategy.start:
            for source in ("train", "evaluate"):
                _report_aggregation(cls, source, on_metrics)

    Strategy.start = reporting(loop)  # type: ignore[method-assign]
    Strategy.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment,method-assign]


def watch_subclasses(module: str, base: type[Strategy] = Strategy) -> None:
    """Watch a module's unpickled strategies, which had no methods when their classes were made."""
    for kind in base.__subclasses__():
        if kind.__module__ == module:
            vars(Strategy)["__init_subclass__"].__func__(kind)
        watch_subclasses(module, kind)


def _report_aggregation(cls: Any, source: str, on_metrics: OnMetrics) -> None:
    name = f"aggregate_{source}"
    own = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def aggregate(self: Strategy, *args: Any, **kwargs: Any) -> Any:
        method = own.__get__(self) if own else getattr(super(cls, self), name)
        result = method(*args, **kwargs)
        on_metrics(source, result[-1] if isinstance(result, tuple) and result else result)
        return result

    setattr(cls, name, aggregate)


def _reporting_evaluation(
    start: Callable[..., Result], on_metrics: OnMetrics
) -> Callable[..., Result]:
    @functools.wraps(start)
    def start_with_reports(*args: Any, **kwargs: Any) -> Result:
        if evaluate_fn := kwargs.get("evaluate_fn"):

            @functools.wraps(evaluate_fn)
            def evaluate(*arguments: Any, **keywords: Any) -> Any:
                on_metrics("server", metrics := evaluate_fn(*arguments, **keywords))
                return metrics

            kwargs["evaluate_fn"] = evaluate
        return start(*args, **kwargs)

    return start_with_reports
