"""One epoch of SGD, written as Flower's tutorials write it."""

import time
from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from workloads.task import build_model, examples_and_batch, load_share

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train on this client's data. The workloads without data only change a few weights."""
    began = time.time()
    workload = str(context.run_config["workload"])
    client = int(context.node_config["partition-id"])
    weights = message.content.array_records["arrays"].to_torch_state_dict()
    if workload == "personal":
        context.state["own"] = ArrayRecord({"layer": torch.rand(500_000)})
    if workload in ("large", "medium", "empty", "personal"):
        for tensor in weights.values():
            tensor[0] += client
        return _reply(message, weights, 1, began)
    if workload == "idle":
        return _reply(message, weights, examples_and_batch("tiny", client)[0], began)

    examples, batch = examples_and_batch(workload, client)
    images, labels = load_share(str(context.run_config["data"]), client, examples)
    if context.run_config["batched"]:
        batches = zip(torch.split(images, batch), torch.split(labels, batch), strict=True)
        return _reply(message, _train_batched(weights, batches), examples, began)

    device = "cuda" if context.run_config["gpu"] else "cpu"
    images, labels, model = images.to(device), labels.to(device), build_model(workload).to(device)
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=float(context.run_config["learning-rate"]))
    batches = zip(torch.split(images, batch), torch.split(labels, batch), strict=True)
    if context.run_config["fit"]:
        from umbel.batched import fit

        module = _OwnForward(model) if context.run_config["own-forward"] else model
        fit(module, batches, optimizer, torch.nn.functional.cross_entropy)
        return _reply(message, model.state_dict(), examples, began)

    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    return _reply(message, model.state_dict(), examples, began)


class _OwnForward(torch.nn.Module):
    """`fit` cannot know what this computes without running it."""

    def __init__(self, layers: torch.nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        for layer in self.layers.children():
            images = layer(images)
        return images


def _train_batched(
    weights: dict[str, torch.Tensor], batches: Iterable[tuple[torch.Tensor, ...]]
) -> dict[str, torch.Tensor]:
    from umbel.batched import train
    from workloads.functional import step

    return train(step, weights, batches)[0]


def _reply(
    message: Message, weights: dict[str, torch.Tensor], examples: int, began: float
) -> Message:
    metrics = MetricRecord({"num-examples": examples, "began": began})
    return Message(
        RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message
    )
