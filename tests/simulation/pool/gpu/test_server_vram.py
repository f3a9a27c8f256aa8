"""A ServerApp that evaluates on a GPU gets its VRAM back from the workers."""

import pytest

import umbel
from tests.apps import profiles
from tests.gpus import FEW_CORES, SEEN_OR_HIDDEN, gpu


def evaluating_app(make_app, megabytes, then="pass"):
    """Three clients fill a GPU of 4,500 MB, and the server evaluates on it after each round."""
    return make_app(
        top="import cuda",
        train="""
        with cuda.tensor(1000):
            note(f"round{round}", os.getpid())
            time.sleep(0.1)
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
def test_vram_that_the_server_has_given_back_is_kept_for_it(make_app, install_gpus, hidden):
    install_gpus(gpu("a", 4500, hidden=hidden))
    app = evaluating_app(make_app, 3900, then="cuda.empty_cache()")
    app.simulate(4, **FEW_CORES)
    assert app.notes("evaluated") == [0, 1, 2, 3]
    assert not app.observer.failures


@SEEN_OR_HIDDEN
def test_resumed_server_finds_room_on_the_gpu(make_app, install_gpus, hidden):
    install_gpus(gpu("a", 4500, hidden=hidden))
    app = evaluating_app(make_app, 2600, then="round == 2 and crash_once('crash')")
    with pytest.raises(umbel.RunError, match="SIGKILL"):
        app.simulate(6, out="run", **FEW_CORES)
    app.simulate(6, out="run", resume=True, **FEW_CORES)
    assert app.notes("evaluated") == [0, 1, 2, 0, 1, 2, 3]


def test_server_that_turns_to_the_gpu_late_gets_the_workers_caches(make_app, install_gpus):
    install_gpus(gpu("a", 4500))
    app = evaluating_app(make_app, "1500 * (round == 3)")
    app.simulate(6, **FEW_CORES)
    assert app.notes("evaluated") == [3]
    assert set(app.notes("round2")) & set(app.notes("round3"))  # the workers stay


def test_exclusive_gpu_that_the_server_holds_is_avoided_or_else_named(make_app, install_gpus):
    install_gpus(gpu("a", 8000, mode="EXCLUSIVE_PROCESS"), gpu("b", 2000, mode="EXCLUSIVE_PROCESS"))
    app = evaluating_app(make_app, 100)
    assert {call["gpu"] for call in profiles(app.simulate(2, **FEW_CORES))} == {1}
    install_gpus(gpu("a", 8000, mode="EXCLUSIVE_PROCESS"))
    with pytest.raises(umbel.RunError, match="exclusive-process mode"):
        app.simulate(2, **FEW_CORES)
