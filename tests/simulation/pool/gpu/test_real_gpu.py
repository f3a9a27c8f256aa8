"""Runs on a real NVIDIA GPU with PyTorch's CUDA build. Without a GPU, these tests are skipped."""

import pytest

import umbel
from tests.apps import max_concurrent, profiles, run_umbel
from tests.gpus import MB, in_round
from umbel.profiling.cards import visible_cards

pytestmark = [
    pytest.mark.skipif(not visible_cards(), reason="needs an NVIDIA GPU"),
    pytest.mark.fresh_processes,
]

HOLD = "held = torch.ones({}, dtype=torch.uint8, device='cuda'); torch.cuda.synchronize()"

CONVOLUTIONS = """
import torch
from torch import nn

def network():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)]
    return nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(16 * 28 * 28, 10)).cuda()
"""

TRAINING_CLIENT = f"""
{CONVOLUTIONS}
app = ClientApp()

@app.train()
def train(message, context):
    net = network()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(10):
        images, labels = torch.randn(64, 3, 32, 32).cuda(), torch.randint(10, (64,)).cuda()
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    records = dict(arrays=ArrayRecord(net.state_dict()), m=MetricRecord({{"num-examples": 1}}))
    return Message(RecordDict(records), reply_to=message)
"""

EVALUATING_SERVER = f"""
{CONVOLUTIONS}
app = ServerApp()

@app.main()
def main(grid, context):
    net = network()

    def evaluate(number, arrays):
        if number == 3:
            crash_once("server")
        net.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({{"mean": net.eval()(torch.randn(8, 3, 32, 32).cuda()).mean().item()}})

    FedAvg(1.0, 0.0).start(grid, ArrayRecord(net.state_dict()), 3, evaluate_fn=evaluate)
"""


@pytest.fixture(autouse=True)
def card(monkeypatch):
    first = visible_cards()[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first.uuid)
    return first


def test_clients_are_measured_and_as_many_share_the_gpu_as_fit(make_app, card):
    size = int(card.total_bytes * 0.27)
    app = make_app(top="import torch", train=f"{HOLD.format(size)}; time.sleep(0.5)")
    result = app.simulate(6, workers=6)
    assert not app.final_failures()
    for call in in_round(result, 2):
        tensors = call["peak_vram_bytes"] - (call["context_vram_bytes"] or 0)
        assert tensors == pytest.approx(size, abs=100 * MB)
    assert max_concurrent(in_round(result, 2)) in (2, 3)


def test_client_that_computes_without_a_pause_has_a_high_load(make_app):
    train = """
    square, end = torch.ones(8192, 8192, device="cuda"), time.monotonic() + 1.5
    while time.monotonic() < end:
        (square @ square).sum().item()
    """
    result = make_app(top="import torch", train=train).simulate(1)
    assert profiles(result)[-1]["gpu_load"] > 0.6


def test_weights_depend_neither_on_the_workers_nor_on_a_resume(make_app):
    app = make_app(client=TRAINING_CLIENT, server=EVALUATING_SERVER)
    assert run_umbel("simulate", app.path, "--clients", 4, "--workers", 1, "--out", "a").returncode
    resumed = app.simulate(4, workers=2, out="a", resume=True)
    unbroken = app.simulate(4, workers=4)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.rounds[-1].metrics == unbroken.rounds[-1].metrics


def test_client_that_outgrows_its_estimate_is_tried_again(make_app, card):
    small, large = int(card.total_bytes * 0.3), int(card.total_bytes * 0.8)
    train = f"""
    if (round, client) == (2, 0):
        wait_until(lambda: notes("holds"))
    try:
        {HOLD.format(f"{large} if (round, client) == (2, 0) else {small}")}
    except torch.OutOfMemoryError:
        note("refused")
        raise
    if (round, client) == (2, 1):
        note("holds")
        wait_until(lambda: notes("refused"))
    """
    app = make_app(top="import torch", train=train)
    app.simulate(2)
    assert {(f.client, f.cause, f.retried) for f in app.observer.failures} == {(0, "vram", True)}


def test_client_that_fits_on_no_gpu_ends_the_run(make_app, card):
    app = make_app(top="import torch", train=HOLD.format(2 * card.total_bytes))
    with pytest.raises(umbel.RunError, match=card.kind):
        app.simulate(1)


def test_worker_whose_context_a_kernel_broke_is_replaced(make_app):
    train = """
    index = 99 if first_time("fault") else 0
    torch.ones(3, device="cuda")[torch.tensor([index], device="cuda")].item()
    """
    app = make_app(top="import torch", train=train)
    result = app.simulate(2, workers=1)
    assert [failure.retried for failure in app.observer.failures] == [True]
    assert result.weights()["w"].tolist() == [1, 1, 1]


def test_server_gets_the_vram_that_idle_workers_have_cached(make_app, card):
    main = f"""
    import torch

    def evaluate(number, arrays):
        if number:
            {HOLD.format(int(card.total_bytes * 0.45))}
            del held
            torch.cuda.empty_cache()

    FedAvg(1.0, 0.0).start(grid, model(), 3, evaluate_fn=evaluate)
    """
    train = f"{HOLD.format(int(card.total_bytes * 0.27))}; time.sleep(0.3)"
    app = make_app(top="import torch", train=train, main=main)
    assert len(app.simulate(4).rounds) >= 3
    assert not app.final_failures()
