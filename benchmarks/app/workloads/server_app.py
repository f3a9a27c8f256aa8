"""A server that notes when each round ended, so that every engine is timed by the same clock."""

import itertools
import json
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from workloads.asynchronous import updates
from workloads.task import build_model, initial_weights, load_share

IMPORTED_AT = time.time()

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds and write the log."""
    config = context.run_config
    workload, per_round = str(config["workload"]), int(config["per-round"])
    test = _tester(workload, str(config["data"])) if config["evaluates"] else None
    ends: list[float] = []
    replies: list[int] = []
    starts: list[float] = []
    costs: list[tuple[float, float, int]] = []

    def count(records: list[RecordDict], _weight: str) -> MetricRecord:
        replies.append(len(records))
        starts.append(min(cast(float, r.metric_records["metrics"]["began"]) for r in records))
        return MetricRecord()

    def end_round(_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        metrics = test(arrays) if test else None
        ends.append(datetime.now().timestamp())  # with a fleet, `time.time` is simulated
        costs.append((time.process_time(), time.thread_time(), _network_bytes()))
        return metrics

    arrays = ArrayRecord(initial_weights(workload))
    if config["asynchronous"]:
        end_round(0, arrays)
        stream = updates(grid, arrays, per_round)
        for number in range(int(config["rounds"])):
            usable = (reply.content for reply in stream if reply.has_content())
            count(list(itertools.islice(usable, per_round)), "")
            end_round(number + 1, arrays)
    else:
        strategy = (FedAvg if config["folded"] else _OwnFedAvg)(
            fraction_train=1e-9,  # so that min_train_nodes decides
            min_train_nodes=per_round,
            min_available_nodes=per_round,
            fraction_evaluate=0.0,
            train_metrics_aggr_fn=count,
        )
        strategy.start(grid, arrays, num_rounds=int(config["rounds"]), evaluate_fn=end_round)
    log = {"imported_at": IMPORTED_AT, "first_call_at": starts[0], "ends": ends, "replies": replies}
    Path(str(config["log"])).write_text(json.dumps(log | {"costs": costs}))


class _OwnFedAvg(FedAvg):
    """With a method of its own, a strategy gets each whole reply."""

    def aggregate_train(self, *args: Any, **kwargs: Any) -> Any:
        return super().aggregate_train(*args, **kwargs)


def _network_bytes() -> int:
    """Return the traffic so far in the run's network namespace, which has only a loopback."""
    return sum(counters.bytes_recv for counters in psutil.net_io_counters(pernic=True).values())


def _tester(workload: str, data: str) -> Callable[[ArrayRecord], MetricRecord]:
    """Return a function that holds a test set and a scratch model in its closure."""
    (images, labels), model = load_share(data, 0, 10_000), build_model(workload)

    def test(arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        with torch.no_grad():
            guesses = torch.cat([model(batch).argmax(1) for batch in torch.split(images, 500)])
        return MetricRecord({"accuracy": (guesses == labels).float().mean().item()})

    return test
