"""Runs a plan from start to end: the motes discover each other, train if asked to, and infer."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np

from umbel.errors import InputError, RunError
from umbel.splitting.arrays import Floats, single_threaded_blas
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.losses import gives_logits, loss_and_gradient
from umbel.splitting.models.network import DenseLayer, DenseNetwork, apply_head
from umbel.splitting.plan.plan import NetworkPlan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.mote import RoundCommand, RoundKind
from umbel.splitting.runtime.radio import MemoryRadio, MoteRadio
from umbel.splitting.runtime.results import MoteTraffic, SplitRun
from umbel.splitting.runtime.sharding import configure_motes, reassemble
from umbel.splitting.runtime.udp_radio import MAX_PROCESSES, UdpRadio


def start_motes(
    plan: NetworkPlan, examples: ExampleSet, kind: str, loss: float, seed: int
) -> MoteRadio:
    """Start a mote for each node, on the radio of this kind: "udp" or "memory"."""
    if kind == "udp" and len(plan.nodes) > MAX_PROCESSES:
        raise InputError(
            f"the plan has {len(plan.nodes)} nodes, and --radio udp starts up to {MAX_PROCESSES} "
            "processes; use --radio memory"
        )
    names = [node.name for node in plan.nodes]
    return (UdpRadio if kind == "udp" else MemoryRadio)(
        configure_motes(plan, examples), names, loss, seed
    )


@single_threaded_blas()
def run(
    plan: NetworkPlan,
    examples: ExampleSet,
    radio: MoteRadio,
    *,
    epochs: int,
    rate: float,
    seed: int,
    on_epoch: Callable[[int, float], None] | None = None,
) -> SplitRun:
    """Train and infer on the motes, and do the same on the unsplit network for comparison."""
    rng, losses, whole = np.random.default_rng(seed), [], plan.network
    with closing(radio):
        radio.run_round(RoundCommand(RoundKind.DISCOVER))
        for epoch in range(1, epochs + 1):
            rows = rng.permutation(len(examples)).tolist()
            losses.append(train(radio, rows, rate))
            whole = _train_whole(whole, examples, rows, rate)
            if on_epoch:
                on_epoch(epoch, losses[-1])
        scores = infer(radio, range(len(examples)))
        reports = radio.reports()
    outputs = apply_head(plan.network.head, scores)
    trained = reassemble(plan.network, [report.shards for report in reports])
    names = [*(node.name for node in plan.nodes), "sink"]
    *motes, sink = (
        MoteTraffic(name=name, **asdict(report.counters))
        for name, report in zip(names, reports, strict=True)
    )
    remarks, accuracy = list(examples.remarks), examples.accuracy(outputs)
    if plan.precision == "int8":
        remarks.append("these motes compute in floats; umbel split export measures int8's error")
    before = examples.accuracy(plan.network(examples.inputs)) if epochs else None
    if before and before > (accuracy or 0):
        remarks.append(f"training has lowered the accuracy, from {before:.1%}; try a lower --rate")
    return SplitRun(
        outputs=outputs,
        largest_error=float(np.abs(outputs - whole(examples.inputs)).max()),
        accuracy=accuracy,
        losses=tuple(losses),
        passes=(epochs + 1) * len(examples),
        motes=tuple(motes),
        sink=sink,
        plan=summarise(replace(plan, network=trained)),
        remarks=tuple(remarks),
    )


def train(radio: MoteRadio, rows: Sequence[int], rate: float) -> float:
    """Take a step of gradient descent on each of these examples. Returns the mean loss."""
    total = 0.0
    for row in rows:
        radio.run_round(RoundCommand(RoundKind.TRAIN, row, rate))
        if not np.isfinite(total := total + radio.sink.loss):
            raise RunError(f"training diverged at --rate {rate:g}; lower it")
    return total / len(rows)


def infer(radio: MoteRadio, rows: Sequence[int]) -> Floats:
    """Run a forward pass on each of these examples. Returns the scores that reach the sink."""
    scores = []
    for row in rows:
        radio.run_round(RoundCommand(RoundKind.INFER, row))
        if not np.isfinite(radio.sink.scores).all():
            raise RunError(
                f"example {row + 1} overflows 32-bit floats; scale the inputs, or lower --rate"
            )
        scores.append(radio.sink.scores)
    return np.array(scores)


@np.errstate(all="ignore")
def _train_whole(
    network: DenseNetwork, examples: ExampleSet, rows: list[int], rate: float
) -> DenseNetwork:
    assert examples.targets is not None
    are_logits = gives_logits(network, examples.has_classes)
    for row in rows:
        sums, values = network.trace(examples.inputs[[row]])
        errors = loss_and_gradient(values[-1], examples.targets[[row]], are_logits)[1]
        gradients = network.gradients(sums, values, errors)
        layers = (
            DenseLayer(layer.weights - rate * weights, layer.bias - rate * bias, layer.activation)
            for layer, (weights, bias) in zip(network.layers, gradients, strict=True)
        )
        network = replace(network, layers=tuple(layers))
    return network
