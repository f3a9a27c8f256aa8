"""How many clients share a GPU, with stand-ins for NVML and for PyTorch's allocator."""

import pytest

import umbel
from tests.apps import max_concurrent, profiles
from tests.gpus import FEW_CORES, MB, SEEN_OR_HIDDEN, gpu, in_round, vram_app
from umbel.profiling.profile import Profile
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.simulation.pool.worker.handle import Allocation, Attempt


@SEEN_OR_HIDDEN
def test_as_many_share_a_gpu_as_fit_with_their_contexts(make_app, install_gpus, hidden):
    install_gpus(gpu("a", 4500, hidden=hidden))
    app = vram_app(make_app, 1000, concurrent=3)
    result = app.simulate(6, **FEW_CORES)
    assert not app.observer.failures
    assert max_concurrent(in_round(result, 2)) == 3  # without the contexts, four would
    call = in_round(result, 2)[-1]
    expected = (1000 * MB, None) if hidden else (1300 * MB, 300 * MB)
    assert (call["peak_vram_bytes"], call["context_vram_bytes"]) == expected
    assert call["gpu"] == 0


def test_busy_gpu_gets_no_more_clients_however_much_vram_is_free(make_app, install_gpus):
    install_gpus(gpu("a", 80_000))
    result = vram_app(make_app, 100, load=100, seconds=0.25).simulate(2, **FEW_CORES)
    assert max_concurrent(in_round(result, 2)) == 1
    assert {call["gpu_load"] for call in in_round(result, 2)} == {1.0}


def test_load_on_a_crowded_gpu_is_taken_for_what_the_call_would_use_alone():
    attempt = Attempt(QueuedCall(0, 0, "train"), 1, Allocation(0))
    measured = Profile(2, 2, 1, 0, gpu_seconds=0.4, gpu_load=0.2, peak_vram_bytes=MB)
    for demands, load in ([0.4, 0.8], 0.2), ([2, 3], 0.5), ([9], 1):
        attempt.gpu_demands = demands
        assert attempt.completed(measured, guesses_vram=False) == measured._replace(gpu_load=load)


def test_call_that_nvml_cannot_see_is_charged_the_load_of_its_gpu(make_app, install_gpus):
    install_gpus(gpu("a", 80_000, hidden=True))
    result = vram_app(make_app, 100, load=80, seconds=0.5).simulate(1, **FEW_CORES)
    # It is a mean of looks from outside, and one may fall before or after the work.
    assert 0.4 <= in_round(result, 2)[0]["gpu_load"] <= 0.8 + 1e-9


def test_large_clients_get_the_large_gpu_while_small_ones_use_the_other(make_app, install_gpus):
    install_gpus(gpu("small", 2500), gpu("large", 8000))
    app = vram_app(make_app, "6000 if client < 2 else 1500", concurrent=2)
    app.simulate(4, **FEW_CORES)
    places = dict(app.notes("round2"))
    assert (places[0], places[1]) == ("large", "large")
    assert "small" in (places[2], places[3])
    assert not [failure for failure in app.observer.failures if failure.round == 2]


@SEEN_OR_HIDDEN
def test_what_others_hold_is_left_alone(make_app, install_gpus, hidden):
    install_gpus(gpu("a", 10_000, foreign=6500, hidden=hidden))
    app = vram_app(make_app, 1000, concurrent=2)
    result = app.simulate(4, **FEW_CORES)
    assert not app.observer.failures
    assert max_concurrent(in_round(result, 2)) == 2


def test_vram_flag_bounds_what_is_taken_of_each_gpu(make_app, install_gpus):
    peaks = install_gpus(gpu("a", 80_000))
    vram_app(make_app, 1000, concurrent=2).simulate(4, vram="3GB", **FEW_CORES)
    assert peaks() == [2600]


def test_client_that_outgrows_its_estimate_is_tried_again_with_more(make_app, install_gpus):
    install_gpus(gpu("a", 4000))
    app = make_app(
        top="import cuda",
        train="""
        grows = round == 2 and client == 0
        if grows:
            wait_until(lambda: notes("holds"))
        try:
            with cuda.tensor(3000 if grows else 1000):
                if round == 2 and client == 1:
                    note("holds")
                    wait_until(lambda: notes("refused"))
        except RuntimeError:
            note("refused")
            raise
        """,
    )
    result = app.simulate(2, run_config={"rounds": 3}, **FEW_CORES)
    assert {(f.client, f.cause, f.retried) for f in app.observer.failures} == {(0, "vram", True)}
    assert [finished.failed for finished in result.rounds] == [0, 0, 0]
    assert max_concurrent(in_round(result, 3)) == 1


def test_client_that_fits_on_no_gpu_ends_the_run_which_resumes_on_a_larger_one(
    make_app, install_gpus
):
    install_gpus(gpu("a", 4000, foreign=1000))
    app = vram_app(make_app, "9000 if (round, client) == (2, 1) else 100", seconds=0)
    with pytest.raises(umbel.RunError, match=r"GPU 0 \(a\) has 4 GB, and others hold 1 GB"):
        app.simulate(2, out="run", **FEW_CORES)
    install_gpus(gpu("a", 16_000))
    assert app.simulate(2, out="run", resume=True, **FEW_CORES).weights()["w"].tolist() == [1, 1, 1]


def test_last_try_for_vram_costs_no_worker_that_is_out_of_its_way(make_app, install_gpus):
    install_gpus(gpu("a", 4000))
    train = """
    note("pid", [round, os.getpid()])
    wait_until(lambda: round < 2 or len({pid for r, pid in notes("pid") if r >= 2}) >= 3)
    if (round, client) == (3, 0):
        raise RuntimeError("CUDA out of memory")
    """
    app = make_app(train=train)
    app.simulate(3, run_config={"rounds": 3}, **FEW_CORES)
    assert app.final_failures() == [(3, 0, "vram")]
    pids = [{pid for r, pid in app.notes("pid") if r == number} for number in (2, 3)]
    assert pids[1] <= pids[0]


@SEEN_OR_HIDDEN
def test_cache_that_blocks_another_client_is_freed_and_its_worker_kept(
    make_app, install_gpus, hidden
):
    install_gpus(gpu("a", 6200, hidden=hidden))
    app = make_app(
        top="import cuda",
        train="""
        with cuda.tensor(4500 if client == 0 else 1000):
            note(f"round{round}", client)
            wait_until(lambda: round < 2 or not client or len({*notes(f"round{round}")} - {0}) == 3)
        """,
    )
    result = app.simulate(4, run_config={"rounds": 3}, **FEW_CORES)
    assert not [failure for failure in app.observer.failures if failure.round > 1]
    small = [call for call in in_round(result, 3) if call["client"]]
    assert {call["peak_vram_bytes"] - (call["context_vram_bytes"] or 0) for call in small} == {
        1000 * MB
    }
    assert {call["worker"] for call in small} <= {call["worker"] for call in in_round(result, 2)}


def test_worker_whose_context_is_broken_is_replaced_and_its_client_tried_again(
    make_app, install_gpus
):
    install_gpus(gpu("a", 4000))
    app = make_app(
        top="broken = []",
        train="""
        if broken or first_time("fault") or (round, client) == (2, 3):
            broken.append(True)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        """,
    )
    app.simulate(4, workers=1)
    assert app.final_failures() == [(2, 3, "raised")]


def test_app_without_a_gpu_is_not_held_back_by_a_full_one(make_app, install_gpus):
    install_gpus(gpu("a", 4000, foreign=4000))
    app = make_app(train="note(f'{round}'); wait_until(lambda: round < 2 or len(notes('2')) == 4)")
    result = app.simulate(4, **FEW_CORES)
    assert not app.observer.failures  # each client ends only once all four have begun
    assert len({call["worker"] for call in in_round(result, 2)}) == 4


def test_clients_that_load_data_first_do_not_all_start_on_one_gpu(make_app, install_gpus):
    install_gpus(gpu("a", 8000))
    app = make_app(
        top="import cuda",
        train="compute(0.8 * first_time('load'))\nwith cuda.tensor(3000): compute(0.2)",
    )
    result = app.simulate(5, run_config={"rounds": 1}, **FEW_CORES)
    first, *others = sorted(profiles(result), key=lambda call: call["started"])
    assert others[0]["started"] >= first["started"] + 0.8
    assert not app.observer.failures


def test_vram_that_nothing_reports_is_learnt_once_it_has_run_out(make_app, install_gpus):
    install_gpus(gpu("a", 8000, hidden=True))
    app = make_app(
        top="import cuda; del sys.modules['torch.cuda']",
        train="with cuda.tensor(3000): compute(0.2)\ncuda.empty_cache()",
    )
    result = app.simulate(4, run_config={"rounds": 4}, **FEW_CORES)
    assert not app.final_failures()
    assert max(failure.round for failure in app.observer.failures) < 4
    assert all(call["peak_vram_bytes"] for call in in_round(result, 4))


@pytest.mark.parametrize("traits", [{"kind": "unreadable"}, {"hidden": True}], ids=str)
def test_last_try_gets_the_vram_that_idle_workers_hold_unseen(make_app, install_gpus, traits):
    install_gpus(gpu("a", 4000, **traits))
    app = make_app(
        top="import cuda; del sys.modules['torch.cuda']",
        train="""
        with cuda.tensor(3500 if (round, client) == (3, 0) else 1000):
            note(f"round{round}")
            wait_until(lambda: round != 2 or len(notes("round2")) == 2)
        """,
    )
    app.simulate(2, run_config={"rounds": 3}, **FEW_CORES)
    assert app.observer.failures
    assert not app.final_failures()


def test_drivers_reserve_is_not_taken_for_what_others_hold(make_app, install_gpus):
    install_gpus(gpu("a", 4000, reserved=500))
    with pytest.raises(umbel.RunError, match=r"GPU 0 \(a\) has 4 GB\n"):
        vram_app(make_app, 3400).simulate(1)
