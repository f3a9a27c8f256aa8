"""The server on a GPU, compute modes, MIG, the binding of workers, and determinism."""

import pytest

import umbel
from tests.apps import most_at_once, profiles
from tests.gpus import ROOMY, SEEN_OR_HIDDEN, gpu, holding, in_round


def evaluating(make_app, megabytes, then="pass"):
    """Three clients fill a GPU of 4,500 MB, and the server evaluates on it after each round."""
    return make_app(
        top="import cuda",
        train="""
        with cuda.tensor(1000):
            note(f"round{round}", os.getpid())
            compute(0.1)
        """,
        main=f"""
        import cuda

        def evaluate(round, arrays):
            if size := {megabytes}:
                with cuda.tensor(size):
                    note("evaluated", round)
            {then}

        FedAvg(1.0, 0.0).start(grid, model(), 3, evaluate_fn=evaluate)
        """,
    )


@SEEN_OR_HIDDEN
def test_vram_that_the_server_has_given_back_is_kept_for_it(make_app, install, hidden):
    install(gpu("a", 4500, hidden=hidden))
    app = evaluating(make_app, 3900, then="cuda.empty_cache()")
    app.simulate(4, **ROOMY)
    assert app.notes("evaluated") == [0, 1, 2, 3]
    assert not app.heard.failures


@SEEN_OR_HIDDEN
def test_resumed_server_finds_room_on_the_gpu(make_app, install, hidden):
    install(gpu("a", 4500, hidden=hidden))
    app = evaluating(make_app, 2600, then="round == 2 and crash_once('crash')")
    with pytest.raises(umbel.RunError, match="SIGKILL"):
        app.simulate(6, out="run", **ROOMY)
    app.simulate(6, out="run", resume=True, **ROOMY)
    assert app.notes("evaluated") == [0, 1, 2, 2, 3]


def test_server_that_turns_to_the_gpu_late_gets_the_workers_caches(make_app, install):
    install(gpu("a", 4500))
    app = evaluating(make_app, "1500 * (round == 3)")
    app.simulate(6, **ROOMY)
    assert app.notes("evaluated") == [3]
    assert set(app.notes("round2")) & set(app.notes("round3"))  # the workers stay


@SEEN_OR_HIDDEN
def test_gpu_in_exclusive_mode_gets_one_worker_at_a_time(make_app, install, hidden):
    exclusive = {"mode": "EXCLUSIVE_PROCESS", "hidden": hidden, "reserved": 400}
    install(gpu("a", 8000, **exclusive), gpu("b", 8000, **exclusive))
    app = holding(make_app, 100, company=2)
    result = app.simulate(5, **ROOMY)
    assert not app.heard.failures
    assert [most_at_once(in_round(result, 2, gpu=index)) for index in (0, 1)] == [1, 1]


def test_exclusive_gpu_loses_no_client_without_profiling(make_app, install):
    install(gpu("a", 8000, mode="EXCLUSIVE_PROCESS", hidden=True))
    app = holding(make_app, 100)
    app.simulate(3, profiling=False, **ROOMY)
    assert not app.final_failures()


def test_exclusive_gpu_that_the_server_holds_is_avoided_or_else_named(make_app, install):
    install(gpu("a", 8000, mode="EXCLUSIVE_PROCESS"), gpu("b", 2000, mode="EXCLUSIVE_PROCESS"))
    app = evaluating(make_app, 100)
    assert {call["gpu"] for call in profiles(app.simulate(2, **ROOMY))} == {1}
    install(gpu("a", 8000, mode="EXCLUSIVE_PROCESS"))
    with pytest.raises(umbel.RunError, match="exclusive-process mode"):
        app.simulate(2, **ROOMY)


PICKS = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '2,1'; import cuda"


@pytest.mark.parametrize(
    "top",
    [PICKS, f"{PICKS}\nwith cuda.tensor(1): pass", f"{PICKS}; log = open(__file__)"],
    ids=["forked", "starts CUDA", "imported anew"],
)
def test_workers_stay_on_their_gpus_among_those_that_the_app_picks(make_app, install, top):
    peaks = install(gpu("a", 3000), gpu("b", 3000), gpu("c", 3000))
    app = make_app(
        top=top,
        train="""
        with cuda.tensor(1500) as name:
            note(f"round{round}", [client, name])
            wait_until(lambda: round < 2 or len(notes("round2")) == 2)
        """,
    )
    result = app.simulate(2, **ROOMY)
    planned = {call["client"]: "cb"[call["gpu"]] for call in in_round(result, 2)}
    assert dict(app.notes("round2")) == planned
    assert (set(planned.values()), peaks()[0]) == ({"b", "c"}, 0)


def test_client_may_still_hide_its_gpu(make_app, install):
    install(gpu("a", 3000))
    name = "os.environ['CUDA_VISIBLE_DEVICES']"
    app = make_app(train=f"{name} = '-1'; note('sees', {name})")
    app.simulate(1)
    assert app.notes("sees") == ["-1", "-1"]


@pytest.mark.parametrize("visible", [None, "0", "MIG-a"])
def test_mig_instance_is_packed_although_its_parent_may_not_be_read(
    make_app, install, monkeypatch, visible
):
    install(gpu("a", 3000, kind="MIG"))
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    app = holding(make_app, 1000, company=2)
    result = app.simulate(3, **ROOMY)
    assert not app.heard.failures
    assert most_at_once(in_round(result, 2, gpu=0)) == 2


@pytest.mark.parametrize(
    ("traits", "told"),
    [
        ({"kind": "unreadable"}, "GPU 0 cannot be read through NVML (Insufficient Permissions)"),
        ({"mode": "PROHIBITED"}, "GPU 0 is in the compute mode Prohibited"),
    ],
)
def test_gpu_that_is_left_out_is_named_and_hides_none_after_it(
    make_app, install, monkeypatch, traits, told
):
    install(gpu("a", 8000, **traits), gpu("b", 2000))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    app = holding(make_app, 100, seconds=0)
    app.simulate(2, **ROOMY)
    assert told in app.heard.notices
    assert {name for _, name in app.notes("round2")} == {"b"}


@pytest.mark.parametrize("traits", [{"kind": "unreadable"}, {"hidden": True}], ids=str)
def test_last_try_gets_the_vram_that_idle_workers_hold_unseen(make_app, install, traits):
    install(gpu("a", 4000, **traits))
    app = make_app(
        top="import cuda; del sys.modules['torch.cuda']",
        train="""
        with cuda.tensor(3500 if (round, client) == (3, 0) else 1000):
            note(f"round{round}")
            wait_until(lambda: round != 2 or len(notes("round2")) == 2)
        """,
    )
    app.simulate(2, run_config={"rounds": 3}, **ROOMY)
    assert app.heard.failures
    assert not app.final_failures()


def test_drivers_reserve_is_not_taken_for_what_others_hold(make_app, install):
    install(gpu("a", 4000, reserved=500))
    with pytest.raises(umbel.RunError, match=r"GPU 0 \(a\) has 4 GB\n"):
        holding(make_app, 3400).simulate(1)


# Real PyTorch, on a machine that has a GPU's device file or none.
TORCH_SETTINGS = """
import umbel.flower.app.determinism
umbel.flower.app.determinism.GPU_DEVICE_FILES[:] = [NOTES / "gpu"]
import torch

def settings():
    torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))  # which has no deterministic form
    return [torch.get_deterministic_debug_mode(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")]
"""


@pytest.mark.parametrize(
    ("has_gpu", "choice", "expected"),
    [
        (True, "", [1, ":4096:8"]),
        (True, "torch.set_deterministic_debug_mode(0)", [0, ":4096:8"]),
        (False, "", [0, None]),
    ],
    ids=["default", "the app's own choice", "no GPU"],
)
def test_pytorch_takes_deterministic_algorithms_on_a_gpu(
    make_app, monkeypatch, has_gpu, choice, expected
):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    app = make_app(
        top=TORCH_SETTINGS + choice,
        train="note('settings', settings())",
        main="""
        grid.send_and_receive(ask(grid))
        note("settings", sys.modules["client"].settings())
        """,
    )
    if has_gpu:
        app.note("gpu")
    app.simulate(2)
    assert app.notes("settings") == [expected] * 3
