from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

from tests.splitting.cases import plans, random_plan
from umbel.errors import InputError, RunError
from umbel.splitting.models.activations import ACTIVATIONS
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.packets import Packet
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split, split_demo
from umbel.splitting.runtime.mote import Mote, RoundCommand, RoundKind, Sink
from umbel.splitting.runtime.radio import MemoryRadio
from umbel.splitting.runtime.runner import infer, start_motes
from umbel.splitting.runtime.sharding import configure_motes, reassemble
from umbel.splitting.search.api import plan_split

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def examples_for(plan, count=2):
    rng, sizes = np.random.default_rng(1), plan.network.sizes
    return ExampleSet(rng.normal(size=(count, sizes[0])), rng.dirichlet(np.ones(sizes[-1]), count))


def by_torch(network, inputs, target):
    """The scores and the gradients, with none of Umbel's arithmetic."""
    values, parameters = torch.tensor(inputs), []
    for layer in network.layers:
        weights, bias = (
            torch.tensor(a.astype(float), requires_grad=True) for a in (layer.weights, layer.bias)
        )
        parameters.append((weights, bias))
        values, name = (weights * (weights != 0)) @ values + bias, layer.activation.name
        if name != "identity":
            alpha = [layer.activation.alpha] * (name in ("leaky_relu", "elu"))
            values = getattr(torch.nn.functional, name)(values, *alpha)
    if network.head:
        torch.nn.functional.cross_entropy(values, torch.tensor(target)).backward()
    else:
        ((values - torch.tensor(target)).square().sum() / 2).backward()
    return values.detach().numpy(), [(w.grad.numpy(), b.grad.numpy()) for w, b in parameters]


@given(plans(), st.sampled_from([0, 0.3]))
def test_outputs_and_gradients_equal_the_whole_networks(plan, trouble):
    examples = examples_for(plan)
    scores, gradients = by_torch(plan.network, examples.inputs[1], examples.targets[1])
    names = [node.name for node in plan.nodes]
    radio = MemoryRadio(configure_motes(plan, examples), names, loss=trouble, seed=0, echo=trouble)
    radio.run_round(RoundCommand(RoundKind.DISCOVER))
    np.testing.assert_allclose(infer(radio, [0, 1])[1], scores, **CLOSE)
    radio.run_round(RoundCommand(RoundKind.TRAIN, example=1, rate=1.0))
    after = reassemble(plan.network, [report.shards for report in radio.reports()])
    for old, new, (weights, bias) in zip(plan.network.layers, after.layers, gradients, strict=True):
        np.testing.assert_allclose(old.weights - new.weights, weights, **CLOSE)
        np.testing.assert_allclose(old.bias - new.bias, bias, **CLOSE)


@given(plans(widest=14))
def test_what_is_on_the_air_is_what_the_plan_predicts(plan):
    """Counted by listening in, and not by the motes."""
    *motes, sink = configure_motes(plan, examples_for(plan))
    everyone, received = [*map(Mote, motes), Sink(sink)], []
    for kind in (RoundKind.DISCOVER, RoundKind.INFER):
        air = everyone[-1].start(RoundCommand(kind))
        for data, to in air:
            received.append(Packet.decode(data))
            assert len(data) <= plan.packet_bytes
            for mote in everyone if to is None else [everyone[to]]:
                air += mote.receive(data)
        assert everyone[-1].is_idle
    summary, stages = summarise(plan), 2 * len(plan.network.sizes)
    for mote, node in zip(everyone, (*summary.nodes, summary.sink), strict=True):
        own = [p for p in received if p.sender == mote.config.number and p.kind < stages]
        assert sum(len(p.body) // 4 for p in own) == node.tx
        assert (len(own), sum(len(p.encode()) for p in own)) == (node.tx_packets, node.tx_bytes)
        assert mote.report().counters.rx == node.rx


@given(plans())
def test_a_mote_is_told_only_its_own_weights_and_readings(plan):
    examples = examples_for(plan)
    for config in configure_motes(plan, examples):
        for shard, holders in zip(config.shards, plan.placement.assignment, strict=True):
            assert np.count_nonzero(shard.weights) == (holders == config.number).sum()
        sensor = -1 if config.number == config.sink else config.number
        assert np.array_equal(config.readings, examples.inputs[:, plan.placement.sensors == sensor])


@pytest.mark.parametrize("loss", [0, 0.15])
def test_processes_over_udp_train_and_infer_like_the_whole_network(loss):
    plan = random_plan(
        [12, 7, 5, 3], 3, senses=True, owners=bool(loss), activations=list(ACTIVATIONS)[1:]
    )
    examples = examples_for(plan, 3)
    children = psutil.Process().children()
    data = examples.inputs, examples.targets
    run = run_split(summarise(plan), data, epochs=1, rate=0.1, loss=loss)
    assert psutil.Process().children() == children
    assert run.largest_error < 1e-5 < np.abs(run.outputs - plan.network(examples.inputs)).max()
    for mote, node in zip((*run.motes, run.sink), (*run.plan.nodes, run.plan.sink), strict=True):
        assert (mote.rx, mote.tx) == (6 * node.rx, 6 * node.tx)
    assert not loss or sum(mote.resent_packets for mote in run.motes)


def test_a_mote_that_dies_is_named():
    plan = random_plan([4, 3, 2], 2)
    with closing(start_motes(plan, examples_for(plan), "udp", 0, 0)) as radio:
        radio.run_round(RoundCommand(RoundKind.DISCOVER))
        radio.processes[1].kill()
        with pytest.raises(RunError, match="node-1 ended with status -9"):
            radio.run_round(RoundCommand(RoundKind.INFER))


def test_motes_end_when_their_parent_is_gone():
    plan = random_plan([4, 2], 1)
    with closing(start_motes(plan, examples_for(plan), "udp", 0, 0)) as radio:
        radio.processes[0].stdin.close()
        assert radio.processes[0].wait() == 0


def test_a_dead_radio_is_reported_and_gives_no_answer():
    with pytest.raises(RunError, match="node-0, node-1 are still missing"):
        run_split(summarise(random_plan([4, 3, 2], 2)), radio="memory", loss="100%")


def test_scraps_and_other_networks_packets_are_ignored():
    plan = random_plan([6, 4, 2], 2)
    examples = examples_for(plan)
    *nodes, sink = configure_motes(plan, examples)
    everyone = [*map(Mote, nodes), Sink(sink)]
    for kind in (RoundKind.DISCOVER, RoundKind.INFER):
        air = everyone[-1].start(RoundCommand(kind))
        for data, _ in air:
            packet = Packet.decode(data)
            wrong = packet._replace(body=bytes(len(packet.body)))
            noise = [data[:5], wrong._replace(tag=packet.tag ^ 1).encode()]
            if kind == RoundKind.INFER and packet.body:
                noise += [data[:-1], wrong._replace(round=packet.round - 1).encode()]
            for mote in everyone:
                air += [sent for each in (*noise, data) for sent in mote.receive(each)]
    np.testing.assert_allclose(everyone[-1].scores, plan.network(examples.inputs)[0], **CLOSE)


def test_training_on_motes_learns_digits(digits):
    _, (inputs, labels), _ = digits
    plan = plan_split([64, 12, 10], nodes=2, layout="tiling", packet_size=255)
    run = run_split(plan, (inputs, labels), examples=300, epochs=3, rate=0.05, radio="memory")
    assert run.losses[-1] < run.losses[0] / 2
    assert run.accuracy > 0.85


def test_training_that_diverges_is_reported():
    plan = random_plan([4, 3, 2], 2, activations=["identity"])
    examples = examples_for(plan, 20)
    with pytest.raises(RunError, match="lower"):
        run_split(
            summarise(plan), (examples.inputs, examples.targets), epochs=2, rate=100, radio="memory"
        )


def test_training_needs_labels():
    with pytest.raises(InputError, match="no labels"):
        run_split(summarise(random_plan([2, 2], 1)), [[1, 2]], epochs=1)


def test_the_fire_alarm_sounds_for_a_fire_alone_and_costs_more_with_two_brains():
    one, two = split_demo(radio="memory", loss=0.05)
    assert [scene for scene, sounds in one.alarms if sounds] == ["a fire"]
    assert two.alarms == one.alarms
    assert two.losses == pytest.approx(one.losses, rel=1e-3)
    assert list(two.packets) == ["discover", "gather", "train", "operate"]
    assert two.packets["train"] > 1.3 * one.packets["train"]


def test_libsvm_from_zero_with_no_index_zero_is_not_read_one_input_off(digits):
    model, _, (inputs, labels) = digits
    plan = plan_split(model, nodes=2, layout="vertical")

    def accuracy(rows, *, is_from_zero, first_pair=""):
        dump_svmlight_file(rows, labels[:100], "d.svm", zero_based=is_from_zero)
        Path("d.svm").write_text(Path("d.svm").read_text().replace(" ", f" {first_pair} ", 1))
        return run_split(plan, "d.svm", radio="memory").accuracy

    rows = inputs[:100] * (np.arange(64) < 63)  # so that counting from 1 leaves the same doubt
    right = model.score(rows, labels[:100])
    assert accuracy(rows, is_from_zero=False) == right
    assert accuracy(rows, is_from_zero=True, first_pair="0:0") == right
    with pytest.raises(InputError, match="far better if its indices count from 0"):
        accuracy(rows, is_from_zero=True)
