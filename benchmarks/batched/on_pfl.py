"""Runs the workload `tiny` on Apple's simulator pfl, with a process for each core.

    torchrun -m benchmarks.batched.on_pfl APP CLIENTS RUN_CONFIG_AS_JSON

pfl is given the clients' sizes, so that it can balance its processes. It evaluates only in round 1.
"""

import gc
import json
import os
import sys
import time
from functools import partial
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from benchmarks.batched.rivals import write_log
from workloads.task import build_model, examples_and_batch, load_share


class _Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = build_model("tiny")

    def loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layers(images), labels)

    def metrics(self, *_batch: torch.Tensor, **_options: object) -> dict[str, object]:
        return {}


class _Clock(TrainingProcessCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.ends = [time.time()]
        self.replies: list[int] = []

    def after_central_iteration(self, metrics: Any, _model: Any, **_: object) -> tuple[bool, Any]:
        self.ends.append(time.time())
        figures = metrics.to_simple_dict()
        self.replies += [int(figures[name]) for name in figures if "number of devices" in name]
        return False, Metrics()


def _share(data: str, client: int) -> Any:
    return Dataset(load_share(data, client, examples_and_batch("tiny", client)[0]), user_id=client)


def main(_app: str, clients: str, run_config: str) -> None:
    """Run the rounds and write the log."""
    config = json.loads(run_config)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {client: examples_and_batch("tiny", client)[0] for client in range(int(clients))}
    sampler = get_user_sampler("random", list(sizes))
    data = FederatedDataset(partial(_share, config["data"]), sampler, user_id_to_weight=sizes)
    network = _Network()
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
    gc.freeze()
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=config["rounds"],
            evaluation_frequency=config["rounds"] + 1,
            train_cohort_size=config["per-round"],
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=0.05, local_batch_size=20
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock := _Clock()],
        send_metrics_to_platform=False,
    )
    if os.environ["RANK"] == "0":
        write_log(config["log"], clock.ends, clock.replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
