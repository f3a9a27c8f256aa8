"""Clients that use `umbel.batched` train in groups, and get what they would get alone."""

import numpy as np
import pytest

import umbel
from tests.apps import profiles

TOP = """
    import torch
    from umbel.batched import train as take_steps

    def step(weights, batch):
        loss_of = lambda w: ((batch[0] @ w - 1) ** 2).mean()
        gradient, loss = torch.func.grad_and_value(loss_of)(weights["w"])
        {step}
        return {{"w": weights["w"] - 0.1 * gradient}}, loss
"""
# Random numbers and state on both sides of the call, and data of unequal sizes.
TRAIN = """
    context.state["last"] = ConfigRecord({{"round": round}})
    data = torch.rand(3 + client % 11, 3)
    {before}
    with torch.no_grad():
        trained, _ = take_steps(step, {{"w": torch.tensor(weights).float()}}, zip(data.split(4)))
    assert torch.is_grad_enabled()
    weights = trained["w"].numpy() + np.random.rand() + random.random() + torch.rand(1).item()
    weights = weights / 10 + context.state["last"]["round"]
"""


@pytest.fixture
def batched_app(make_app):
    def make(step="", before="", **parts):
        return make_app(top=TOP.format(step=step), train=TRAIN.format(before=before), **parts)

    return make


def largest_group(result):
    return max(call.get("group", 1) for call in profiles(result))


def test_groups_give_the_weights_of_single_clients(batched_app):
    app = batched_app()
    grouped, plain = app.simulate(60), app.simulate(60, batching=False)
    assert largest_group(grouped) >= 8
    assert largest_group(plain) == 1
    np.testing.assert_allclose(grouped.weights()["w"], plain.weights()["w"], rtol=0, atol=1e-5)
    assert app.simulate(60, workers=1).weights_sha256 == grouped.weights_sha256


def test_selection_the_clock_and_resuming_work_as_without_groups(batched_app):
    main = """
    stop = lambda round, arrays: crash_once("crash") if round == 2 else None
    FedAvg(0.5, 0.0).start(grid, model(), 3, evaluate_fn=stop)
    """
    app = batched_app(main=main)
    options = {"fleet": "phones", "select": "utility", "example_time": "1ms"}
    with pytest.raises(umbel.RunError):
        app.simulate(40, out="run", **options)
    with pytest.raises(umbel.InputError, match="--no-batching"):
        app.simulate(40, out="run", resume=True, batching=False, **options)
    resumed = app.simulate(40, out="run", resume=True, **options)
    assert resumed.weights_sha256 == app.simulate(40, **options).weights_sha256
    plain = app.simulate(40, batching=False, **options)
    assert [(r.clients, r.simulated_seconds) for r in resumed.rounds] == [
        (r.clients, r.simulated_seconds) for r in plain.rounds
    ]


def test_client_that_fails_in_a_group_fails_alone(batched_app):
    before = """
    if round == 2 and client == 7: os.kill(os.getpid(), signal.SIGSEGV)
    if round == 2 and client == 8: data = data[:, :2]
    if round == 2 and client == 9: raise ValueError("no data")
    """
    app = batched_app(before=before)
    assert largest_group(app.simulate(40)) > 1
    assert sorted(app.final_failures()) == [(2, 7, "crashed"), (2, 8, "raised"), (2, 9, "raised")]
    assert {failure.client for failure in app.observer.failures} == {7, 8, 9}


def test_step_that_vmap_refuses_is_taken_plainly_with_a_word(batched_app):
    app = batched_app(step="gradient = torch.nn.functional.dropout(gradient)")
    result = app.simulate(12)
    assert "vmap cannot take this step" in app.observer.output
    assert result.weights_sha256 == app.simulate(12, batching=False).weights_sha256


def test_step_that_draws_from_numpy_gives_each_client_its_own_numbers(batched_app):
    app = batched_app(step="gradient = gradient * np.random.rand()")
    result = app.simulate(12)
    assert "one by one: it draws random numbers" in app.observer.output
    assert result.weights_sha256 == app.simulate(12, batching=False).weights_sha256


def test_clients_that_fill_one_buffer_each_train_on_their_own_data(batched_app):
    reuse = 'data = globals().setdefault("buffer", torch.empty(13, 3))[: len(data)].copy_(data)'
    result = batched_app(before=reuse).simulate(30)
    assert largest_group(result) > 1
    assert result.weights_sha256 == batched_app().simulate(30).weights_sha256


def test_client_that_vmap_refuses_does_not_change_how_the_next_ones_train(batched_app):
    step = "len(batch[0]) > 1 or loss.item()"
    app = batched_app(step=step, before="data = data[: 1 if first_time('odd') else 2]")
    assert largest_group(app.simulate(8, workers=1)) > 1


def test_lack_of_memory_under_vmap_is_not_taken_for_a_refusal(batched_app):
    app = batched_app(step="first_time('short') and torch.empty(1 << 58)")
    app.simulate(1)
    assert [(f.cause, f.retried) for f in app.observer.failures] == [("memory", True)]
    assert "vmap cannot" not in app.observer.output


FIT = """
    layers = [torch.nn.Conv2d(1, 16, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(30)] * (client % 2)
    network = torch.nn.Sequential(
        *layers, torch.nn.Flatten(), torch.nn.Linear(16 if layers else 1024, 3)
    )
    network[-1].bias.data = torch.tensor(weights).float()
    examples = torch.utils.data.TensorDataset(
        torch.rand(20 + client, 1, 32, 32), torch.randint(3, (20 + client,))
    )
    kind = torch.optim.RMSprop if client > 5 else torch.optim.SGD
    fit(
        network,
        torch.utils.data.DataLoader(examples, 8, shuffle=True),
        kind(network.parameters(), lr=1e-4 if client > 5 else 1e-2),
        torch.nn.CrossEntropyLoss(),
    )
    weights = network[-1].bias.detach().numpy()
"""


def test_fit_gives_the_same_bits_on_any_workers_and_says_once_what_is_slow(make_app):
    app = make_app(top="import torch; from umbel.batched import fit", train=FIT)
    result = app.simulate(10, workers=2)
    assert [line for line in app.observer.notices.splitlines() if "batched.fit" in line] == [
        "umbel.batched.fit is no faster than a plain loop for a client, because its optimizer is "
        "RMSprop, and not SGD, Adam or AdamW"
    ]
    assert app.simulate(10, debug=True).weights_sha256 == result.weights_sha256
    plain = app.simulate(10, debug=True, batching=False)
    assert plain.weights_sha256 != result.weights_sha256
    np.testing.assert_allclose(result.weights()["w"], plain.weights()["w"], rtol=0, atol=1e-5)
