"""FedAvg that notes when each round ended, so that every engine is timed by the same clock."""

import json
import time
from pathlib import Path
from typing import cast

from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from workloads.task import initial_weights

IMPORTED_AT = time.time()

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds and write the log."""
    config = context.run_config
    per_round = int(config["per-round"])
    ends: list[float] = []
    replies: list[int] = []
    starts: list[float] = []

    def count(records: list[RecordDict], _weight: str) -> MetricRecord:
        replies.append(len(records))
        starts.append(min(cast(float, r.metric_records["metrics"]["began"]) for r in records))
        return MetricRecord()

    strategy = FedAvg(
        fraction_train=1e-9,  # so that min_train_nodes decides
        min_train_nodes=per_round,
        min_available_nodes=per_round,
        fraction_evaluate=0.0,
        train_metrics_aggr_fn=count,
    )
    strategy.start(
        grid,
        ArrayRecord(initial_weights(str(config["workload"]))),
        num_rounds=int(config["rounds"]),
        evaluate_fn=lambda _round, _arrays: ends.append(time.time()),
    )
    log = {"imported_at": IMPORTED_AT, "first_call_at": starts[0], "ends": ends, "replies": replies}
    Path(str(config["log"])).write_text(json.dumps(log))
