"""Runs the workload `tiny` as a plain training loop on all cores, with no engine and no Flower.

    python -m benchmarks.batched.plain APP CLIENTS RUN_CONFIG_AS_JSON

Each process keeps one model and one optimizer, and sends back only the sum of its clients' weights.
"""

import gc
import json
import multiprocessing
import random
import sys
import time
from functools import partial

import torch

from benchmarks.batched.rivals import write_log
from umbel.profiling.machine import usable_cores
from workloads.task import build_model, examples_and_batch, initial_weights, load_share

_MODEL = build_model("tiny")
_OPTIMIZER = torch.optim.SGD(_MODEL.parameters(), lr=0.05)


def _examples(client: int) -> int:
    return examples_and_batch("tiny", client)[0]


def _train(data: str, start: list[torch.Tensor], clients: list[int]) -> list[torch.Tensor]:
    weights = [parameter.data for parameter in _MODEL.parameters()]
    sums = [torch.zeros_like(tensor) for tensor in weights]
    for client in clients:
        examples, batch = examples_and_batch("tiny", client)
        images, labels = load_share(data, client, examples)
        for tensor, first in zip(weights, start, strict=True):
            tensor.copy_(first)
        for x, y in zip(torch.split(images, batch), torch.split(labels, batch), strict=True):
            _OPTIMIZER.zero_grad()
            torch.nn.functional.cross_entropy(_MODEL(x), y).backward()  # type: ignore[no-untyped-call]
            _OPTIMIZER.step()
        for total, tensor in zip(sums, weights, strict=True):
            total.add_(tensor, alpha=examples)
    return sums


def main(_app: str, clients: str, run_config: str) -> None:
    """Run the rounds and write the log."""
    config, cores = json.loads(run_config), usable_cores()
    torch.set_num_threads(1)
    weights = list(initial_weights("tiny").values())
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        ends, replies = [time.time()], []
        for _ in range(config["rounds"]):
            chosen = sorted(random.sample(range(int(clients)), config["per-round"]), key=_examples)
            shares = [chosen[core::cores] for core in range(cores)]
            sums = pool.map(partial(_train, config["data"], weights), shares, chunksize=1)
            examples = sum(map(_examples, chosen))
            weights = [torch.stack(parts).sum(0) / examples for parts in zip(*sums, strict=True)]
            ends.append(time.time())
            replies.append(len(chosen))
    write_log(config["log"], ends, replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
