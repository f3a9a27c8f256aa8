"""A whole run: the motes discover each other, train if asked to, and infer."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np

from umbel.errors import InputError, RunError
from umbel.splitting.arrays import Floats, on_one_thread
from umbel.splitting.examples import Examples
from umbel.splitting.losses import gives_logits, loss_and_gradient
from umbel.splitting.network import Layer, Network, apply_head
from umbel.splitting.plan import Plan
from umbel.splitting.results import MoteTraffic, SplitRun
from umbel.splitting.runtime.briefs import briefs, reassemble
from umbel.splitting.runtime.mote import Order, Task
from umbel.splitting.runtime.radio import MemoryRadio, Radio
from umbel.splitting.runtime.udp import MAX_PROCESSES, UdpRadio


def open_radio(plan: Plan, examples: Examples, kind: str, loss: float, seed: int) -> Radio:
    """Switch on the motes."""
    if kind == "udp" and len(plan.nodes) > MAX_PROCESSES:
        raise InputError(
            f"the plan has {len(plan.nodes)} nodes, and --radio udp starts up to {MAX_PROCESSES} "
            "processes; use --radio memory"
        )
    names = [node.name for node in plan.nodes]
    return (UdpRadio if kind == "udp" else MemoryRadio)(briefs(plan, examples), names, loss, seed)


@on_one_thread()
def run(
    plan: Plan,
    examples: Examples,
    radio: Radio,
    *,
    epochs: int,
    rate: float,
    seed: int,
    on_epoch: Callable[[int, float], None] | None = None,
) -> SplitRun:
    """Do it on the motes, and for comparison on the whole network."""
    rng, losses, whole = np.random.default_rng(seed), [], plan.network
    with closing(radio):
        radio.perform(Order(Task.DISCOVER))
        for epoch in range(1, epochs + 1):
            rows = rng.permutation(len(examples)).tolist()
            losses.append(train(radio, rows, rate))
            whole = _train_whole(whole, examples, rows, rate)
            if on_epoch:
                on_epoch(epoch, losses[-1])
        scores = infer(radio, range(len(examples)))
        reports = radio.reports()
    outputs = apply_head(plan.network.head, scores)
    trained = reassemble(plan.network, [report.shares for report in reports])
    names = [*(node.name for node in plan.nodes), "sink"]
    *motes, sink = (
        MoteTraffic(name=name, **asdict(report.tally))
        for name, report in zip(names, reports, strict=True)
    )
    remarks, accuracy = list(examples.remarks), examples.accuracy(outputs)
    if plan.precision == "int8":
        remarks.append("these motes compute in floats; umbel split export measures int8's error")
    if (
        (before := examples.accuracy(plan.network(examples.inputs)))
        and epochs
        and before > (accuracy or 0)
    ):
        remarks.append(f"training has lowered the accuracy, from {before:.1%}; try a lower --rate")
    return SplitRun(
        outputs=outputs,
        largest_error=float(np.abs(outputs - whole(examples.inputs)).max()),
        accuracy=accuracy,
        losses=tuple(losses),
        passes=(epochs + 1) * len(examples),
        motes=tuple(motes),
        sink=sink,
        plan=replace(plan, network=trained).summary(),
        remarks=tuple(remarks),
    )


def train(radio: Radio, rows: Sequence[int], rate: float) -> float:
    """A step of gradient descent on each of these examples. Returns the mean loss."""
    total = 0.0
    for row in rows:
        radio.perform(Order(Task.TRAIN, row, rate))
        if not np.isfinite(total := total + radio.sink.loss):
            raise RunError(f"training diverged at --rate {rate:g}; lower it")
    return total / len(rows)


def infer(radio: Radio, rows: Sequence[int]) -> Floats:
    """The scores that reach the sink."""
    scores = []
    for row in rows:
        radio.perform(Order(Task.INFER, row))
        if not np.isfinite(radio.sink.scores).all():
            raise RunError(
                f"example {row + 1} overflows 32-bit floats; scale the inputs, or lower --rate"
            )
        scores.append(radio.sink.scores)
    return np.array(scores)


@np.errstate(all="ignore")
def _train_whole(network: Network, examples: Examples, rows: list[int], rate: float) -> Network:
    assert examples.targets is not None
    are_logits = gives_logits(network, examples.has_classes)
    for row in rows:
        sums, values = network.trace(examples.inputs[[row]])
        errors = loss_and_gradient(values[-1], examples.targets[[row]], are_logits)[1]
        gradients = network.gradients(sums, values, errors)
        layers = (
            Layer(layer.weights - rate * weights, layer.bias - rate * bias, layer.activation)
            for layer, (weights, bias) in zip(network.layers, gradients, strict=True)
        )
        network = replace(network, layers=tuple(layers))
    return network
