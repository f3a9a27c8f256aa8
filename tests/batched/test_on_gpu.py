"""`fit` on an NVIDIA GPU: the usual loop's result, the same bits each time, and no waiting."""

from unittest.mock import patch

import pytest
import torch

from tests.batched.clients import CHAINS, GRAPHS, SEQUENCES, outcome, pairs, seeded, usual_loop
from umbel.batched import fit
from umbel.profiling.cards import visible_cards

pytestmark = pytest.mark.skipif(
    not (torch.version.cuda and visible_cards()), reason="needs an NVIDIA GPU"
)

FAST = SEQUENCES | CHAINS | GRAPHS
del FAST["loader"]  # its sampler draws on the CPU, whatever the default device is


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def on_gpu(train, name):
    with torch.device("cuda"):
        return outcome(train, seeded(FAST[name]))


@pytest.mark.parametrize("name", FAST)
def test_client_ends_as_in_the_usual_loop(worker, name):
    with patch.object(
        torch.Tensor, "backward", autospec=True, side_effect=torch.Tensor.backward
    ) as engine:
        ours = on_gpu(fit, name)
    assert ours[0].is_cuda
    # Some versions of Adam count their steps on the default device, which here is the GPU.
    usual = on_gpu(usual_loop, name)
    torch.testing.assert_close(ours, usual, rtol=1e-3, atol=2e-5, check_device=False)
    assert name in GRAPHS or name == "warm adam" or not engine.called


@pytest.mark.parametrize("name", ["relu", "adam", "own dropout", "images with norm"])
def test_one_seed_gives_the_same_bits(worker, name):
    torch.testing.assert_close(on_gpu(fit, name), on_gpu(fit, name), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "dropout",
        "momentum",
        "adamw",
        "own adam",
        "batch norm",
        "images",
        "convolutions",
        "residual",
    ],
)
def test_no_step_waits_for_the_gpu_even_with_batches_from_the_cpu(worker, name):
    model, batches, optimizer, loss = seeded(FAST[name])
    model.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = fit(model, batches, optimizer, loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.is_cuda
    assert losses.isfinite().all()
    assert not any(state["step"].is_cuda for state in optimizer.state.values() if "step" in state)


@pytest.mark.parametrize("pinned", [False, True])
def test_app_may_fill_its_buffer_again_while_the_gpu_is_behind(worker, pinned):
    ends = []
    for reuses in (False, True):
        model, _, optimizer, loss = seeded(SEQUENCES["relu"])
        batches, buffer = [pairs(5) for _ in range(20)], torch.empty(5, 7, pin_memory=pinned)
        model.cuda()
        torch.cuda._sleep(200_000_000)
        drawn = ((buffer.copy_(x), y) for x, y in batches) if reuses else batches
        ends.append(fit(model, drawn, optimizer, loss))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
