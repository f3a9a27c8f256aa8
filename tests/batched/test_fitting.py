"""`fit` leaves a model and an optimizer as the usual loop does, however it takes its steps."""

import copy
import itertools
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.batched.clients import (
    CHAINS,
    GRAPHS,
    PLAIN,
    SEQUENCES,
    client,
    mlp,
    outcome,
    pairs,
    seeded,
    usual_loop,
    with_loss,
)
from umbel.batched import channels_last, fast_loop, fit
from umbel.flower.calls import PackedReply

FAST = SEQUENCES | CHAINS | GRAPHS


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
    assert name in (GRAPHS if engine.called else CHAINS if walk.called else SEQUENCES)
    assert notice_of(worker) is None


ANYWHERE = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Identity, nn.GELU]
ON_IMAGES = [
    partial(nn.Conv2d, 16, 16, 3, padding=1),
    partial(nn.Conv2d, 16, 16, 1, groups=16, bias=False),
    partial(nn.MaxPool2d, 2, ceil_mode=True),
    partial(nn.MaxPool2d, 3, 1, 1),
    partial(nn.BatchNorm2d, 16),
]
ON_ROWS = [partial(nn.Linear, 3, 3), partial(nn.Linear, 3, 3, bias=False), partial(nn.LayerNorm, 3)]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    first=st.lists(st.sampled_from(ON_IMAGES + ANYWHERE), max_size=5),
    last=st.lists(st.sampled_from(ON_ROWS + ANYWHERE), max_size=3),
    frozen=st.sets(st.integers(1, 9)),
    optimizer=st.sampled_from([{}, {"momentum": 0.9}, {"weight_decay": 0.1}]),
    is_own=st.booleans(),
)
def test_any_stack_of_layers_ends_as_in_the_usual_loop(
    worker, monkeypatch, first, last, frozen, optimizer, is_own
):
    monkeypatch.setattr(channels_last, "_MIN_POOLED_VALUES", 1)

    def make(examples):
        kind = type("Own", (nn.Sequential,), {}) if is_own else nn.Sequential
        model = kind(nn.Conv2d(1, 16, 2), *(make() for make in first), nn.Flatten())
        model.append(nn.Linear(model(torch.rand(2, 1, 6, 5)).shape[1], 3))
        model.extend([make() for make in last])
        for place, parameter in enumerate(reversed(list(model.parameters()))):
            parameter.requires_grad_(place not in frozen)
        descent = partial(torch.optim.SGD, lr=0.01, **optimizer)
        return client(model, 0, descent, batches=[pairs(4, 1, 6, 5) for _ in range(3)])

    ours, usual = (outcome(train, seeded(make)) for train in (fit, usual_loop))
    torch.testing.assert_close(ours, usual, rtol=1e-3, atol=1e-4)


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
            outcomes.append(outcome(train, seeded(SEQUENCES["relu"])))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert "autocast" in notice_of(worker)


def test_without_gradients_it_fails_as_the_usual_loop_does(worker):
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        fit(*seeded(SEQUENCES["relu"]))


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


@pytest.mark.parametrize(("name", "is_wide"), [("convolutions", True), ("narrow", False)])
def test_sequence_is_pooled_in_channels_last_order_if_it_is_wide(worker, name, is_wide):
    arguments = seeded(SEQUENCES[name])
    with Operations() as operations:
        fit(*arguments)
    assert set(operations.pooled_in_channels_last) == {is_wide}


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

    model, *rest = seeded(SEQUENCES["relu"])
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
