"""What `--compress` adds to the CPU time of a round of `cnn`, and what it takes off its bytes."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from flwr.app import Array, ArrayRecord, RecordDict

import umbel
from benchmarks.runners import APP, Workload
from benchmarks.suites import Table
from umbel.flower.codec.compression.model import ModelCodec
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.flower.codec.compression.update import Residuals, compress_update, decompress_update
from umbel.runs.events import Round

_SCHEMES = (None, "8bit", "4bit", "top5%")


class _CpuClock(umbel.Observer):
    """Reads the CPU time of all of a run's processes at the end of each round."""

    def __init__(self) -> None:
        self.readings: list[float] = []

    def round_ended(self, finished: Round) -> None:
        processes = psutil.Process().children(recursive=True)
        self.readings.append(sum(sum(process.cpu_times()[:2]) for process in processes))


def compression(data: Path, repeats: int) -> Table:
    """Run the schemes in turn. The same 20 clients train each time, so all have residuals."""
    workload = Workload("cnn", 20, 20, data, rounds=5)
    seconds: dict[str | None, list[float]] = {scheme: [] for scheme in _SCHEMES}
    codec: dict[str | None, list[float]] = {scheme: [] for scheme in _SCHEMES}
    update_bytes = {}
    for _, scheme in itertools.product(range(repeats), _SCHEMES):
        with tempfile.TemporaryDirectory() as name:
            scratch, clock = Path(name), _CpuClock()
            options = {"run_config": workload.run_config(scratch), "out": scratch / "run"}
            run = umbel.simulate(APP, workload.clients, compress=scheme, observer=clock, **options)  # type: ignore[arg-type]
            # The first round has the warm-up, and the workers may have ended with the last.
            seconds[scheme] += [b - a for a, b in itertools.pairwise(clock.readings[:-1])]
            codec[scheme].append(_codec_seconds(run, scheme, workload) if scheme else 0)
        last = run.rounds[-1]
        update_bytes[scheme] = (last.download_bytes + last.upload_bytes) / workload.per_round
    plain = statistics.median(seconds[None])
    yield ["`cnn`", "CPU time of a round, s", "Added", "The codec alone", "kB an update", "Saving"]
    for scheme, times in seconds.items():
        yield [
            f"`{scheme}`" if scheme else "Uncompressed",
            f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})",
            f"{statistics.median(times) / plain - 1:+.1%}",
            f"{statistics.median(codec[scheme]) / plain:.1%}",
            f"{update_bytes[scheme] / 1000:,.0f}",
            f"{update_bytes[None] / update_bytes[scheme]:.2f}x",
        ]


def _codec_seconds(run: umbel.Simulation, name: str, workload: Workload) -> float:
    """The CPU time of a round's encoding and decoding, which is too small to see in whole runs."""

    def content(step: float) -> RecordDict:
        noise = np.random.default_rng(0)
        arrays = {
            key: Array(values + step * noise.standard_normal(values.shape, np.float32))
            for key, values in run.weights().items()
        }
        return RecordDict({"arrays": ArrayRecord(arrays)})

    sent, reply = content(0), content(0.001)
    scheme, random = CompressionScheme.parse(name), np.random.PCG64(0)
    residuals: Residuals = {}
    began = time.thread_time()
    ModelCodec().compress(sent)
    for _ in range(run.workers):
        received = (codec := ModelCodec()).decompress(codec.compress(sent) or sent)
    for _ in range(workload.per_round):
        compressed, residuals = compress_update(reply, received, scheme, residuals, random)
        decompress_update(compressed, sent, scheme)
    return time.thread_time() - began
