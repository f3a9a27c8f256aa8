"""Runs a plan from start to end: the motes discover each other, train if asked to, and infer."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np

from umbel.errors import InputError, RunError
from umbel.splitting.arrays import Floats, single_threaded_blas
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.graph_network import AnyNetwork
from umbel.splitting.models.network import apply_head
from umbel.splitting.models.own_values import from_int8
from umbel.splitting.plan.plan import AnyPlan, GraphPlan, NetworkPlan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.mote_config import MoteReport, RoundCommand, RoundKind
from umbel.splitting.runtime.radio import MemoryRadio, MoteRadio
from umbel.splitting.runtime.results import MoteTraffic, SplitRun
from umbel.splitting.runtime.sharding import configure_motes, reassemble
from umbel.splitting.runtime.training import Standardisation, rehearse_epoch
from umbel.splitting.runtime.udp_radio import MAX_PROCESSES, UdpRadio


def start_motes(
    plan: AnyPlan, examples: ExampleSet, kind: str, loss: float, seed: int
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
def run_dense(
    plan: NetworkPlan,
    examples: ExampleSet,
    connect: Callable[[NetworkPlan, ExampleSet], MoteRadio],
    *,
    epochs: int,
    rate: float,
    seed: int,
    on_epoch: Callable[[int, float], None] | None = None,
) -> SplitRun:
    """Train and infer on the motes, and do the same on the unsplit network for comparison.

    `connect` starts the motes.
    """
    units = Standardisation.fit(plan.network, examples) if epochs else None
    whole = units.of_network(plan.network) if units else plan.network
    scaled = units.of_examples(examples) if units else examples
    rng, losses, rates = np.random.default_rng(seed), [], []
    with closing(connect(replace(plan, network=whole), scaled)) as radio:
        radio.run_round(RoundCommand(RoundKind.DISCOVER))
        for epoch in range(1, epochs + 1):
            rows = rng.permutation(len(examples)).tolist()
            whole, safe_rate = rehearse_epoch(whole, scaled, rows, rate)
            rates.append(safe_rate)
            losses.append(train(radio, rows, safe_rate))
            if on_epoch:
                on_epoch(epoch, losses[-1])
        scores = infer(radio, range(len(examples)))
        reports = radio.reports()
    trained = reassemble(whole, [report.shards for report in reports])
    if units:
        back = units.inverse()
        scores, whole = back.outputs(scores), back.of_network(whole)
        trained = back.of_network(trained).as_float32()
    outputs = apply_head(plan.network.head, scores)
    remarks = []
    if lowered := [each for each in rates if each < rate]:
        remarks.append(
            f"--rate {rate:g} would have raised the loss, so {len(lowered)} of {epochs} epochs "
            f"ran at a lower rate, down to {min(lowered):.2g}"
        )
    before = examples.accuracy(plan.network(examples.inputs)) if epochs else None
    if before and before > (examples.accuracy(outputs) or 0):
        remarks.append(f"training has lowered the accuracy, from {before:.1%}; try a lower --rate")
    result = _result(replace(plan, network=trained), examples, outputs, whole, reports)
    return replace(
        result,
        losses=tuple(losses),
        passes=(epochs + 1) * len(examples),
        remarks=(*result.remarks, *remarks),
    )


@single_threaded_blas()
def run_graph(plan: GraphPlan, examples: ExampleSet, radio: MoteRadio) -> SplitRun:
    """Infer on the motes, and compare with the unsplit network."""
    network = plan.network
    with closing(radio):
        tensors = infer(radio, range(len(examples)))
        reports = radio.reports()
    outputs = network.to_outputs(network.to_scores(tensors))
    result = _result(plan, examples, outputs, network, reports)
    if examples.own_type and (quantisation := network.output_quantisation):
        steps = quantisation.encode(outputs)
        return replace(result, outputs=from_int8(steps, examples.own_type))
    return result


def _result(
    plan: AnyPlan,
    examples: ExampleSet,
    outputs: Floats,
    whole: AnyNetwork,
    reports: Sequence[MoteReport],
) -> SplitRun:
    """Describe a run without training, in which the motes gave these outputs."""
    names, remarks = [*(node.name for node in plan.nodes), "sink"], examples.remarks
    *motes, sink = (
        MoteTraffic(name=name, **asdict(report.counters))
        for name, report in zip(names, reports, strict=True)
    )
    if plan.precision == "int8" and not plan.network.is_int8:
        remarks += ("these motes compute in floats; umbel split export measures int8's error",)
    return SplitRun(
        outputs=outputs,
        largest_error=float(np.abs(outputs - whole(examples.inputs)).max()),
        accuracy=examples.accuracy(outputs),
        losses=(),
        passes=len(examples),
        motes=tuple(motes),
        sink=sink,
        plan=summarise(plan),
        remarks=remarks,
    )


def train(radio: MoteRadio, rows: Sequence[int], rate: float) -> float:
    """Take a step of gradient descent on each of these examples. Returns the mean loss."""
    total = 0.0
    for row in rows:
        radio.run_round(RoundCommand(RoundKind.TRAIN, row, rate))
        if not np.isfinite(total := total + radio.sink.program.loss):
            raise RunError(f"training diverged at --rate {rate:g}; lower it")
    return total / len(rows)


def infer(radio: MoteRadio, rows: Sequence[int]) -> Floats:
    """Run a forward pass on each of these examples. Returns the scores that reach the sink."""
    scores = []
    for row in rows:
        radio.run_round(RoundCommand(RoundKind.INFER, row))
        if not np.isfinite(radio.sink.program.scores).all():
            raise RunError(
                f"example {row + 1} overflows 32-bit floats; scale the inputs, or lower --rate"
            )
        scores.append(radio.sink.program.scores)
    return np.array(scores)
