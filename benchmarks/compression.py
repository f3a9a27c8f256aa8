"""What `--compress` adds to the CPU time of a round of `cnn`, and what it takes off its bytes.

The time of training varies by more than compression takes. So the schemes are compared on rounds
whose clients only add noise to the same model, and the difference is set against a real round.
"""

import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import umbel
from benchmarks.runners import APP, Workload
from benchmarks.suites import Table
from umbel.runs.events import Round

_SCHEMES = (None, "8bit", "4bit", "top5%")
_CLIENTS, _ROUNDS = 20, 8


class _CpuClock(umbel.Observer):
    """Reads the CPU time of all of a run's processes at the end of each round."""

    def __init__(self) -> None:
        self._readings: list[float] = []

    def round_ended(self, finished: Round) -> None:
        processes = psutil.Process().children(recursive=True)
        self._readings.append(sum(sum(process.cpu_times()[:2]) for process in processes))

    @property
    def round_seconds(self) -> float:
        """The first round has the warm-up, and the workers may have ended with the last."""
        return (self._readings[-2] - self._readings[0]) / (len(self._readings) - 2)


def compression(data: Path, repeats: int) -> Table:
    """Run the schemes in turn. The same clients train in each round, so all have residuals."""
    with tempfile.TemporaryDirectory() as name:
        config = Workload("cnn", _CLIENTS, _CLIENTS, data, rounds=5).run_config(Path(name))
        out, real = Path(name, "run"), _CpuClock()
        weights = umbel.simulate(APP, _CLIENTS, run_config=config, out=out, observer=real).weights()
    seconds: dict[str | None, list[float]] = {scheme: [] for scheme in _SCHEMES}
    update_bytes = {}
    for _, scheme in itertools.product(range(repeats), _SCHEMES):
        last = _without_training(list(weights.values()), scheme, clock := _CpuClock())
        seconds[scheme].append(clock.round_seconds)
        update_bytes[scheme] = (last.download_bytes + last.upload_bytes) / _CLIENTS
    share = f"Added to a round of {real.round_seconds:.2f} s"
    yield ["`cnn`", "CPU time without training, s", share, "kB an update", "Fewer bytes"]
    for scheme, times in seconds.items():
        added = statistics.median(times) - statistics.median(seconds[None])
        yield [
            f"`{scheme}`" if scheme else "Uncompressed",
            f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})",
            f"{added / real.round_seconds:.1%}" if scheme else "",
            f"{update_bytes[scheme] / 1000:,.0f}",
            f"{update_bytes[None] / update_bytes[scheme]:.2f}x" if scheme else "",
        ]


def _without_training(weights: list[Any], scheme: str | None, clock: _CpuClock) -> Round:
    """Run the rounds, with checkpoints as usual, and return the last."""
    client, server = ClientApp(), ServerApp()

    @client.train()
    def train(message: Message, _context: Context) -> Message:
        noise, arrays = np.random.default_rng(), message.content.array_records["arrays"].values()
        moved = [a.numpy() + noise.standard_normal(a.shape, np.float32) / 1000 for a in arrays]
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(moved), "metrics": metrics})
        return Message(content, reply_to=message)

    @server.main()
    def main(grid: Grid, _context: Context) -> None:
        FedAvg(fraction_evaluate=0).start(grid, ArrayRecord(weights), _ROUNDS)

    with tempfile.TemporaryDirectory() as out:
        return umbel.simulate(
            server_app=server,
            client_app=client,
            clients=_CLIENTS,
            compress=scheme,
            out=out,
            observer=clock,
        ).rounds[-1]
