import copy
import datetime
import enum
import io
import itertools
import json
import logging
import math
import random
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from umbel.flower.app.identity import act_as
from umbel.flower.app.seeding import reseed_from_system
from umbel.flower.codec.fingerprint import fingerprint
from umbel.flower.codec.restorer import RestoreError
from umbel.flower.codec.state import StateCodec
from umbel.flower.codec.variables import constant
from umbel.runs.blobs import Document


@dataclass(frozen=True, slots=True)
class Best:
    score: float


class Pair(NamedTuple):
    left: int
    right: str


class Mood(enum.Enum):
    BOLD = 2


def carried_over(make, change):
    """Change one strategy, save it, and restore that into another that is made the same way."""
    old, new = make(), make()
    saving = StateCodec({"strategy": old})
    change(old)
    tree, parts = saving.save({"strategy": old})
    document = Document(json.loads(json.dumps(tree, allow_nan=False)), parts)
    assert StateCodec({"strategy": new}).restore(document)["strategy"] is new
    return old, new, saving.unsaved


def with_value(value):
    _, new, unsaved = carried_over(FedAvg, lambda strategy: setattr(strategy, "value", value))
    return new.value, unsaved


VALUES = [
    *(None, True, 10**30, -0.0, math.inf, math.nan, 1j, "\ud800", b"\0\n", bytearray(b"ab")),
    *((1, [2.5]), {3}, frozenset([4]), range(1, 9, 2), deque([1, 2], maxlen=2)),
    *({1: "a", (2, 3): None, "form": 0}, OrderedDict(b=1, a=2), Counter("aab")),
    *(defaultdict(list, a=[1]), Path("a/b"), datetime.datetime(2020, 1, 2), datetime.timedelta(3)),
    *(Best(0.5), Pair(1, "x"), Mood.BOLD, SimpleNamespace(a=1), math.sqrt, Best),
    *(np.float32(0.1), np.int64(3), np.array(7), np.eye(2, dtype="f2").T, np.array(["a"])),
    *(np.empty((0, 3)), torch.tensor(3), torch.empty(0), torch.ones(2, dtype=torch.bfloat16)),
    *(torch.arange(6.0).reshape(2, 3).T, torch.nn.Parameter(torch.ones(1))),
    RecordDict(
        {
            "a": ArrayRecord([np.ones(2)]),
            "m": MetricRecord({"x": [0.1]}),
            "c": ConfigRecord({"key": b"k"}),
        }
    ),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_value_comes_back_the_same_and_of_the_same_type(value):
    restored, unsaved = with_value(value)
    assert (type(restored), repr(restored), unsaved) == (type(value), repr(value), {})


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda source: source.gauss()),
        (np.random.default_rng, lambda source: source.random()),
        (np.random.RandomState, lambda source: source.randn()),
        (torch.Generator, lambda source: torch.rand(1, generator=source).item()),
    ],
)
def test_generator_goes_on_where_it_was(make, draw, is_original):
    def change(strategy):
        strategy.source = strategy.source or make()
        draw(strategy.source)

    old, new, _ = carried_over(lambda: SimpleNamespace(source=is_original and make()), change)
    assert draw(new.source) == draw(old.source)


def test_apps_own_references_see_what_was_changed_in_place_and_nothing_else():
    held = []

    def make():
        held.append((log := [], first := np.zeros(2), total := np.zeros(2)))
        return SimpleNamespace(log=log, current=first, total=total)

    def change(strategy):
        strategy.log.append("one")
        strategy.current = strategy.current + 1
        strategy.total += 2

    _, new, _ = carried_over(make, change)
    log, first, total = held[1]
    assert (log, first.tolist(), total.tolist()) == (["one"], [0, 0], [2, 2])
    assert new.current.tolist() == [1, 1]


def test_shared_and_circular_references_stay_so():
    def change(strategy):
        strategy.one = strategy.other = [strategy]
        strategy.one.append(strategy.one)

    _, new, _ = carried_over(FedAvg, change)
    assert new.one is new.other is new.one[1]
    assert new.one[0] is new


def test_model_and_optimizer_stay_tied_through_their_state_dicts():
    def make():
        model = torch.nn.Linear(2, 1)
        return SimpleNamespace(model=model, optimizer=torch.optim.Adam(model.parameters()))

    def step(strategy):
        strategy.optimizer.zero_grad()
        strategy.model(torch.ones(2)).square().backward()
        strategy.optimizer.step()
        return strategy.model.weight.tolist()

    old, new, unsaved = carried_over(make, step)
    assert (step(new), unsaved) == (step(old), {})


def test_lambdas_and_local_classes_are_found_again_by_where_they_were():
    def make():
        class Local:
            def __init__(self, count):
                self.count = count

        return SimpleNamespace(rule=lambda: 1, next_rule=lambda: 2, items=[Local(0)])

    def change(strategy):
        strategy.rule = strategy.next_rule
        strategy.items.append(type(strategy.items[0])(5))

    _, new, unsaved = carried_over(make, change)
    assert (new.rule(), [item.count for item in new.items], unsaved) == (2, [0, 5], {})


def test_what_cannot_be_saved_is_named_by_its_path_and_the_rest_is_kept():
    def change(strategy):
        strategy.count = 3
        strategy.late = {"rule": lambda: 1, "items": [np.array([object()])], "steps": iter([1])}

    old, new, unsaved = carried_over(lambda: SimpleNamespace(lock=threading.Lock()), change)
    assert unsaved == {
        "strategy.late['rule']": "function",
        "strategy.late['items'][0]": "ndarray",
        "strategy.late['steps']": "list_iterator",
    }
    assert new.count == 3
    assert type(new.lock) is type(old.lock)


def test_checkpoint_imports_no_library():
    with pytest.raises(RestoreError, match="wave:open cannot be found"):
        StateCodec().restore(Document({"value": {"code": "wave:open"}}))


def test_set_iterates_as_its_copy_does_whatever_it_has_held():
    def change(strategy):
        strategy.unseen = set(range(10**9, 10**9 + 500))
        strategy.unseen -= set(random.Random(0).sample(sorted(strategy.unseen), 490))

    old, new, _ = carried_over(FedAvg, change)
    assert list(new.unseen) == list(old.unseen)


def test_module_keeps_its_plain_attributes_its_aliases_and_its_copies():
    def change(strategy):
        strategy.net.steps = 3
        strategy.weights = dict(strategy.net.named_parameters())
        strategy.best = copy.deepcopy(strategy.net)

    def make():
        return SimpleNamespace(
            net=torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        )

    old, new, unsaved = carried_over(make, change)
    assert (new.net.steps, unsaved) == (3, {})
    assert new.weights["0.weight"] is new.net[0].weight is not new.best[0].weight
    assert new.best(torch.eye(2)).equal(old.net(torch.eye(2)))


def test_kept_replies_come_back():
    act_as(1)
    sent = Message(RecordDict(), 7, "train")
    content = RecordDict({"arrays": ArrayRecord([np.ones(2)])})
    (good, bad), _ = with_value([Message(body, reply_to=sent) for body in (content, Error(3, "x"))])
    assert (good.content, good.metadata.src_node_id, bad.error.reason) == (content, 7, "x")


def test_closure_keeps_its_history_but_its_data_and_its_settings_are_left_alone():
    def make(setting):
        history, best, settings = [], 0, {"value": setting}
        test_set, loader = np.zeros(10**6), threading.Lock()

        def evaluate(score):
            nonlocal best
            history.append(score)
            best = max(best, score)
            return history, best, settings["value"], test_set.size, loader.locked()

        return evaluate, StateCodec(variables={"evaluate_fn": constant(evaluate)})

    evaluate, state = make("first")
    evaluate(5)
    document = state.save({})
    evaluate, resumed = make("second")
    resumed.restore(document)
    assert evaluate(2) == ([5, 2], 5, "second", 10**6, False)
    assert (document.parts, state.unsaved) == ([], {})


def test_generators_that_are_restored_can_be_made_to_forget_their_seed():
    def make():
        return [
            random.Random(0),
            np.random.RandomState(0),
            np.random.default_rng(0),
            torch.Generator(),
        ]

    def draws(generators):
        *others, last = generators
        return [generator.random() for generator in others] + [torch.rand(1, generator=last).item()]

    saved = StateCodec().save({"generators": make()})
    assert draws(StateCodec().restore(saved)["generators"]) == draws(make())
    fresh = draws(StateCodec().restore(saved, reseed_from_system)["generators"])
    assert not set(fresh) & set(draws(make()))


def test_loader_and_logger_are_left_as_the_app_makes_them():
    class Writer(logging.StreamHandler):
        __module__ = "logging"  # a library's object that leads to a file

    def make():
        data = torch.utils.data.TensorDataset(torch.rand(500, 10))
        return SimpleNamespace(loader=torch.utils.data.DataLoader(data), log=Writer(sys.__stderr__))

    def change(strategy):
        strategy.log.lines = (line for line in "ab")
        list(strategy.loader)

    old, new, unsaved = carried_over(make, change)
    assert unsaved == {}
    assert not new.loader.dataset[0][0].equal(old.loader.dataset[0][0])


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.arange(4096.0), lambda x: np.negative(x, x)),
        (lambda: np.arange(12).reshape(3, 4).T, np.random.default_rng(0).shuffle),
        (lambda: torch.zeros(9, dtype=torch.bfloat16), lambda x: x.data.add_(1)),
        (lambda: [np.frombuffer(bytes(8))], lambda x: x.append(x.pop() + 1)),
        (lambda: list(range(5000)), list.reverse),
        (lambda: (None for _ in "ab"), next),
        (lambda: itertools.cycle("ab"), next),
        (lambda: iter(torch.utils.data.DataLoader(range(9))), next),
        (lambda: OrderedDict(a=deque()), lambda x: x["a"].append(1)),
        (io.StringIO, lambda x: x.write("a")),
    ],
)
def test_fingerprint_changes_with_its_value_and_only_then(make, change):
    before = fingerprint(value := make())
    assert fingerprint(value) == before
    change(value)
    assert fingerprint(value) != before


def test_digests_do_not_depend_on_what_else_a_snapshot_holds():
    def digest(values):
        return StateCodec.digests(StateCodec().save(values), ["value"])

    shared = [np.ones(200), {"a": 1}]
    assert digest({"other": shared, "value": [shared]}) == digest({"value": [shared]})
    assert digest({"value": [[np.zeros(200), {"a": 1}]]}) != digest({"value": [shared]})
