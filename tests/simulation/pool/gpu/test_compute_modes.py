"""GPUs that are exclusive, prohibited, unreadable or split into MIG instances."""

import pytest

from tests.apps import max_concurrent
from tests.gpus import FEW_CORES, SEEN_OR_HIDDEN, gpu, in_round, vram_app


@SEEN_OR_HIDDEN
def test_gpu_in_exclusive_mode_gets_one_worker_at_a_time(make_app, install_gpus, hidden):
    exclusive = {"mode": "EXCLUSIVE_PROCESS", "hidden": hidden, "reserved": 400}
    install_gpus(gpu("a", 8000, **exclusive), gpu("b", 8000, **exclusive))
    app = vram_app(make_app, 100, concurrent=2)
    result = app.simulate(5, **FEW_CORES)
    assert not app.observer.failures
    assert [max_concurrent(in_round(result, 2, gpu=index)) for index in (0, 1)] == [1, 1]


def test_exclusive_gpu_loses_no_client_without_profiling(make_app, install_gpus):
    install_gpus(gpu("a", 8000, mode="EXCLUSIVE_PROCESS", hidden=True))
    app = vram_app(make_app, 100)
    app.simulate(3, profiling=False, **FEW_CORES)
    assert not app.final_failures()


@pytest.mark.parametrize("visible", [None, "0", "MIG-a"])
def test_mig_instance_is_packed_although_its_parent_may_not_be_read(
    make_app, install_gpus, monkeypatch, visible
):
    install_gpus(gpu("a", 3000, kind="MIG"))
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    app = vram_app(make_app, 1000, concurrent=2)
    result = app.simulate(3, **FEW_CORES)
    assert not app.observer.failures
    assert max_concurrent(in_round(result, 2, gpu=0)) == 2


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"kind": "unreadable"}, "GPU 0 cannot be read through NVML (Insufficient Permissions)"),
        ({"mode": "PROHIBITED"}, "GPU 0 is in the compute mode Prohibited"),
    ],
)
def test_gpu_that_is_left_out_is_named_and_hides_none_after_it(
    make_app, install_gpus, monkeypatch, traits, message
):
    install_gpus(gpu("a", 8000, **traits), gpu("b", 2000))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    app = vram_app(make_app, 100, seconds=0)
    app.simulate(2, **FEW_CORES)
    assert message in app.observer.notices
    assert {name for _, name in app.notes("round2")} == {"b"}
