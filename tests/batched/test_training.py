import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from umbel.batched import train
from umbel.batched.stacking import stacking_key, train_together
from umbel.batched.training import TrainingRequest, train_alone
from umbel.runtime.environment import app_environment


def loss_of(weights, x, y):
    return torch.nn.functional.cross_entropy(torch.tanh(x @ weights["a"]) @ weights["b"], y)


def step(weights, batch, rate):
    gradients, loss = torch.func.grad_and_value(loss_of)(weights, *batch)
    return {name: weights[name] - rate * gradients[name] for name in weights}, loss


def request_for(examples, epochs=1, rate=0.1):
    source = torch.Generator().manual_seed(examples)
    weights = {"a": torch.randn(6, 9, generator=source), "b": torch.randn(9, 3, generator=source)}
    x, y = torch.randn(examples, 6, generator=source), torch.arange(examples) % 3
    return TrainingRequest(
        step, weights, [*zip(x.split(4), y.split(4), strict=True)] * epochs, {"rate": rate}
    )


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 15), st.integers(1, 3)), min_size=1, max_size=7))
def test_unequal_clients_each_get_what_they_would_alone(sizes):
    requests = [request_for(*size) for size in sizes]
    for own, together in zip(requests, train_together(requests), strict=True):
        torch.testing.assert_close(together, train_alone(own), rtol=0, atol=1e-5)
        torch.testing.assert_close(together, train_together([own])[0], rtol=0, atol=0)


ODD_SIZES = """
import torch
from tests.batched.test_training import TrainingRequest, step, train_together

def transposed(weights, batch, rate):
    new, loss = step({name: tensor.T for name, tensor in weights.items()}, batch, rate)
    return {name: tensor.T for name, tensor in new.items()}, loss

def request():
    weights = {"a": torch.randn(33, 7), "b": torch.randn(3, 33)}
    batch = torch.randn(5, 7), torch.arange(5) % 3
    return TrainingRequest(transposed, weights, [batch] * 3, {"rate": 1})

torch.manual_seed(0)
requests = [request() for _ in range(8)]
for own, together in zip(requests, train_together(requests)):
    torch.testing.assert_close(together, train_together([own])[0], rtol=0, atol=0)
"""


def test_place_in_a_group_changes_no_bit_in_an_apps_environment(request):
    environment, root = app_environment(os.environ, 1), request.config.rootpath
    subprocess.run([sys.executable, "-c", ODD_SIZES], env=environment, cwd=root, check=True)


def test_tensors_stay_on_their_device_and_no_value_is_read():
    """PyTorch's meta device holds no values, and refuses to mix with the CPU."""

    def moved(own):
        weights = {name: tensor.to("meta") for name, tensor in own.weights.items()}
        batches = [tuple(part.to("meta") for part in batch) for batch in own.batches]
        return own._replace(weights=weights, batches=batches)

    requests = [moved(request_for(examples)) for examples in (3, 9, 14)]
    assert stacking_key(requests[0]) != stacking_key(request_for(3))
    trained = train_together(requests)
    assert [len(losses) for _, losses in trained] == [1, 3, 4]
    assert all(t.is_meta for weights, losses in trained for t in (*weights.values(), losses))


def test_only_equal_settings_are_joined():
    assert stacking_key(request_for(3)) == stacking_key(request_for(9))
    assert stacking_key(request_for(3)) != stacking_key(request_for(3, rate=0.2))


def test_given_weights_are_left_alone_even_by_a_step_in_place():
    weights = {"w": torch.zeros(2)}
    trained, losses = train(
        lambda w, b: ({"w": w["w"].add_(b[0])}, 1.0), weights, [[torch.ones(2)]] * 3
    )
    assert (trained["w"].tolist(), losses.tolist()) == ([3, 3], [1, 1, 1])
    assert weights["w"].tolist() == [0, 0]


def test_client_without_batches_keeps_its_weights():
    trained, losses = train(step, {"w": torch.ones(1)}, [])
    assert (trained["w"].item(), len(losses)) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((step, {"w": [1]}, []), 'weight "w" is a list'),
        ((step, {}, [{"x": torch.ones(1)}]), "a batch is a dict"),
        ((step, {}, [(1, 2)]), "a part of a batch is a"),
        ((lambda weights, batch: weights, {}, [()]), "must return the new weights"),
    ],
)
def test_misuse_is_named(arguments, words):
    with pytest.raises(TypeError, match=words):
        train(*arguments)
