"""`fit` leaves a model and an optimizer as the usual loop does, however it takes its steps."""

import copy
import itertools
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.batched.clients import (
    CHAINS,
    DENSE,
    GRAPHS,
    PLAIN,
    client,
    mlp,
    outcome,
    pairs,
    seeded,
    usual_loop,
    with_loss,
)
from umbel.batched import fast_loop, fit
from umbel.flower.calls import PackedReply

FAST = DENSE | CHAINS | GRAPHS


def notice_of(worker):
    return worker.run_one(lambda: PackedReply(None, None, None))[0].warning


def watching(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("name", ["adam", "loader", "batch norm", "images"])
def test_outside_a_simulation_it_is_the_usual_loop(name):
    ours, usual = (outcome(train, seeded(FAST[name])) for train in (fit, usual_loop))
    torch.testing.assert_close(ours, usual, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FAST)
def test_client_takes_the_shortest_way_and_ends_as_in_the_usual_loop(worker, name):
    arguments = seeded(FAST[name])
    with watching(torch.Tensor, "backward") as engine, watching(fast_loop, "walk") as walk:
        ours = outcome(fit, arguments)
    usual = outcome(usual_loop, seeded(FAST[name]))
    torch.testing.assert_close(ours, usual, rtol=1e-4, atol=1e-5)
    assert name in (GRAPHS if engine.called else CHAINS if walk.called else DENSE)
    assert notice_of(worker) is None


@pytest.mark.parametrize(("make", "reason"), PLAIN.values(), ids=PLAIN)
def test_unknown_optimizer_takes_the_plain_loop_and_the_reason_is_given_once(worker, make, reason):
    ours, again, usual = (outcome(train, seeded(make)) for train in (fit, fit, usual_loop))
    torch.testing.assert_close([ours, again], [usual, usual], rtol=0, atol=0)
    assert reason in notice_of(worker)
    assert notice_of(worker) is None


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (nn.ReLU, "forward", lambda _, x: x.tanh()),
        (nn.functional, "cross_entropy", nn.functional.multi_margin_loss.__call__),
        (torch.optim.SGD, "step", lambda _: None),
    ],
)
def test_app_that_patches_pytorch_gets_its_patch(worker, monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    make = with_loss(nn.functional.cross_entropy)
    torch.testing.assert_close(*(outcome(train, seeded(make)) for train in (fit, usual_loop)))


def test_list_of_batches_may_hold_any_sizes_and_forms(worker):
    def make(_):
        inputs, targets = pairs(4)
        odd = [pairs(0), pairs(1), (inputs[:, None], targets), (inputs, torch.rand(4, 3))]
        return client(nn.Sequential(nn.Flatten(), *mlp()), 0, batches=[pairs(5), *odd, pairs(5)])

    ours, usual = (outcome(train, seeded(make)) for train in (fit, usual_loop))
    torch.testing.assert_close(ours, usual, equal_nan=True)


@pytest.mark.parametrize("name", ["frozen later", "switched", "later hook"])
def test_generator_in_a_zip_may_change_the_model_too(worker, name):
    def make(examples):
        model, batches, *rest = FAST[name](examples)
        first, second = itertools.tee(batches)
        return model, zip((x for x, _ in first), (y for _, y in second), strict=True), *rest

    torch.testing.assert_close(*(outcome(train, seeded(make)) for train in (fit, usual_loop)))


def test_autocast_takes_the_plain_loop(worker):
    outcomes = []
    for train in (fit, usual_loop):
        with torch.autocast("cpu"):
            outcomes.append(outcome(train, seeded(DENSE["relu"])))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert "autocast" in notice_of(worker)


def test_without_gradients_it_fails_as_the_usual_loop_does(worker):
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        fit(*seeded(DENSE["relu"]))


@pytest.mark.parametrize("name", ["momentum", "adam", "thawed", "thawed adam", "images"])
def test_app_can_go_on_with_its_own_loop_and_change_all_it_was_given(worker, name):
    ends = []
    for train in (fit, usual_loop):
        model, batches, optimizer, loss = seeded(FAST[name])
        losses = train(model, batches, optimizer, loss).mul_(2)
        more = list(seeded(FAST[name])[1])
        ends.append((losses, outcome(usual_loop, (model, more, optimizer, loss))))
        assert all(parameter.is_contiguous() for parameter in copy.deepcopy(model).parameters())
    torch.testing.assert_close(*ends, rtol=1e-3, atol=1e-5)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.pooled_in_channels_last = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.overloadpacket.__name__)
        if self.seen[-1] == "max_pool2d_with_indices":
            self.pooled_in_channels_last.append(args[0].stride(1) == 1)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["images", "images with norm", "images with penalty"])
def test_images_are_pooled_in_channels_last_order_after_the_first_step(worker, name):
    with Operations() as operations:
        fit(*seeded(FAST[name], 15))
    assert operations.pooled_in_channels_last == [False] * 2 + [True] * 4


def test_images_that_the_model_keeps_are_in_the_usual_order(worker):
    model, *rest = seeded(CHAINS["images kept"])
    fit(model, *rest)
    assert model.kept.is_contiguous()


@pytest.mark.parametrize("name", ["relu", "adamw", "own adam", "batch norm", "proximal", "images"])
def test_no_step_reads_a_value(worker, name):
    """On a GPU, that would wait for all earlier steps."""
    arguments = seeded(FAST[name])
    with Operations() as operations:
        fit(*arguments)
    assert len(operations.seen) > 50
    assert not {"_local_scalar_dense", "item"} & set(operations.seen)


@pytest.mark.parametrize("name", ["momentum", "own forward", "proximal"])
def test_error_in_a_later_step_leaves_the_earlier_ones_taken(worker, name):
    states = []
    for train in (fit, usual_loop):
        model, batches, *rest = seeded(FAST[name], 10)
        with pytest.raises(IndexError, match="Target 3 is out of bounds"):
            train(model, [*batches, (torch.ones(1, 7), torch.tensor([3]))], *rest)
        states.append(model.state_dict())
    torch.testing.assert_close(*states)


def test_operand_that_is_changed_before_the_backward_pass_is_an_error_as_usual(worker):
    def spoil(_, inputs, outputs):
        inputs[0].mul_(2)

    model, *rest = seeded(DENSE["relu"])
    model[0].register_forward_hook(spoil)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(model, *rest)


@pytest.mark.parametrize("name", ["warm adam", "own forward", "proximal"])
def test_model_is_left_in_its_mode_and_without_gradients(worker, name):
    model, *rest = seeded(FAST[name])
    fit(model.eval(), *rest)
    assert not model.training
    assert {parameter.grad for parameter in model.parameters()} == {None}


def test_client_without_batches_keeps_its_weights(worker):
    model, _, optimizer, loss = client(mlp(), 5)
    before = model[0].weight.clone()
    assert (len(fit(model, [], optimizer, loss)), model[0].weight.equal(before)) == (0, True)


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (0, {}, "`model` is of type dict"),
        (1, torch.ones(3, 2), "`batches` is of type Tensor"),
        (1, 20, "`batches` is of type int"),
        (1, pairs(5), "a batch is a Tensor; give a pair"),
        (1, [{"x": 1, "y": 2}], "a batch is a dict; give a pair"),
        (1, [(1, 2, 3)], "a batch is a tuple of 3"),
        (2, torch.optim.SGD, "`optimizer` is a class"),
        (3, nn.CrossEntropyLoss, "`loss` is a class"),
        (3, lambda outputs, targets: 0.5, "loss has returned a float"),
        (3, nn.CrossEntropyLoss(reduction="none"), "loss has returned 5 numbers"),
    ],
)
def test_misuse_is_named(worker, place, value, words):
    arguments = list(client(mlp(), 5))
    arguments[place] = value
    with pytest.raises((TypeError, ValueError), match=words):
        fit(*arguments)
