import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.splitting.cases import plans, random_plan
from tests.splitting.runtime.cases import CLOSE, examples_for
from umbel.splitting.packets import Packet
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.mote import Mote, Sink
from umbel.splitting.runtime.mote_config import RoundCommand, RoundKind
from umbel.splitting.runtime.radio import MemoryRadio
from umbel.splitting.runtime.runner import infer
from umbel.splitting.runtime.sharding import configure_motes, reassemble


def torch_reference(network, inputs, target):
    """Compute the scores and the gradients with torch, and none of Umbel's arithmetic."""
    values, parameters = torch.tensor(inputs), []
    for layer in network.layers:
        weights, bias = (
            torch.tensor(a.astype(float), requires_grad=True) for a in (layer.weights, layer.bias)
        )
        parameters.append((weights, bias))
        values, name = (weights * (weights != 0)) @ values + bias, layer.activation.name
        if name != "identity":
            alpha = [layer.activation.alpha] if name in ("leaky_relu", "elu") else []
            values = getattr(torch.nn.functional, name)(values, *alpha)
    if network.head:
        torch.nn.functional.cross_entropy(values, torch.tensor(target)).backward()
    else:
        ((values - torch.tensor(target)).square().sum() / 2).backward()
    return values.detach().numpy(), [(w.grad.numpy(), b.grad.numpy()) for w, b in parameters]


@given(plans(), st.sampled_from([0, 0.3]))
def test_outputs_and_gradients_equal_the_whole_networks(plan, fault_rate):
    examples = examples_for(plan)
    scores, gradients = torch_reference(plan.network, examples.inputs[1], examples.targets[1])
    names = [node.name for node in plan.nodes]
    radio = MemoryRadio(
        configure_motes(plan, examples), names, loss=fault_rate, seed=0, echo=fault_rate
    )
    radio.run_round(RoundCommand(RoundKind.DISCOVER))
    np.testing.assert_allclose(infer(radio, [0, 1])[1], scores, **CLOSE)
    radio.run_round(RoundCommand(RoundKind.TRAIN, example=1, rate=1.0))
    after = reassemble(plan.network, [report.shards for report in radio.reports()])
    for old, new, (weights, bias) in zip(plan.network.layers, after.layers, gradients, strict=True):
        np.testing.assert_allclose(old.weights - new.weights, weights, **CLOSE)
        np.testing.assert_allclose(old.bias - new.bias, bias, **CLOSE)


@given(plans(max_width=14))
def test_the_packets_sent_are_those_that_the_plan_predicts(plan):
    """The test counts the packets itself, and does not rely on the motes' counters."""
    *motes, sink = configure_motes(plan, examples_for(plan))
    all_motes, received = [*map(Mote, motes), Sink(sink)], []
    for kind in (RoundKind.DISCOVER, RoundKind.INFER):
        air = all_motes[-1].start(RoundCommand(kind))
        for data, to in air:
            received.append(Packet.decode(data))
            assert len(data) <= plan.packet_bytes
            for mote in all_motes if to is None else [all_motes[to]]:
                air += mote.receive(data)
        assert all_motes[-1].is_idle
    summary, stages = summarise(plan), 2 * len(plan.network.sizes)
    for mote, node in zip(all_motes, (*summary.nodes, summary.sink), strict=True):
        own = [p for p in received if p.sender == mote.config.number and p.kind < stages]
        assert sum(len(p.body) // 4 for p in own) == node.tx
        assert (len(own), sum(len(p.encode()) for p in own)) == (node.tx_packets, node.tx_bytes)
        assert mote.report().counters.rx == node.rx


def test_truncated_stale_and_other_networks_packets_are_ignored():
    plan = random_plan([6, 4, 2], 2)
    examples = examples_for(plan)
    *nodes, sink = configure_motes(plan, examples)
    all_motes = [*map(Mote, nodes), Sink(sink)]
    for kind in (RoundKind.DISCOVER, RoundKind.INFER):
        air = all_motes[-1].start(RoundCommand(kind))
        for data, _ in air:
            packet = Packet.decode(data)
            wrong = packet._replace(body=bytes(len(packet.body)))
            noise = [data[:5], wrong._replace(tag=packet.tag ^ 1).encode()]
            if kind == RoundKind.INFER and packet.body:
                noise += [data[:-1], wrong._replace(round=packet.round - 1).encode()]
            for mote in all_motes:
                air += [sent for each in (*noise, data) for sent in mote.receive(each)]
    np.testing.assert_allclose(
        all_motes[-1].program.scores, plan.network(examples.inputs)[0], **CLOSE
    )
