"""Each worker sees one GPU, among those that the user and the app allow."""

import pytest

from tests.gpus import FEW_CORES, gpu, in_round, vram_app

PICKS = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '2,1'; import cuda"


@pytest.mark.parametrize(
    "top",
    [PICKS, f"{PICKS}\nwith cuda.tensor(1): pass", f"{PICKS}; log = open(__file__)"],
    ids=["forked", "starts CUDA", "imported anew"],
)
def test_workers_stay_on_their_gpus_among_those_that_the_app_picks(make_app, install_gpus, top):
    peaks = install_gpus(gpu("a", 3000), gpu("b", 3000), gpu("c", 3000))
    app = make_app(
        top=top,
        train="""
        with cuda.tensor(1500) as name:
            note(f"round{round}", [client, name])
            wait_until(lambda: round < 2 or len(notes("round2")) == 2)
        """,
    )
    result = app.simulate(2, **FEW_CORES)
    planned = {call["client"]: "cb"[call["gpu"]] for call in in_round(result, 2)}
    assert dict(app.notes("round2")) == planned
    assert (set(planned.values()), peaks()[0]) == ({"b", "c"}, 0)


def test_client_may_still_hide_its_gpu(make_app, install_gpus):
    install_gpus(gpu("a", 3000))
    name = "os.environ['CUDA_VISIBLE_DEVICES']"
    app = make_app(train=f"{name} = '-1'; note('sees', {name})")
    app.simulate(1)
    assert app.notes("sees") == ["-1", "-1"]


@pytest.mark.parametrize(
    ("visible", "used"), [("2,1", {"b", "c"}), ("GPU-b", {"b"}), ("0,7,1", {"a"})]
)
def test_only_visible_gpus_are_used(make_app, install_gpus, monkeypatch, visible, used):
    peaks = install_gpus(gpu("a", 2000), gpu("b", 2000), gpu("c", 2000))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    vram_app(make_app, 1000, concurrent=len(used), seconds=0).simulate(2, **FEW_CORES)
    assert {name for name, peak in zip("abc", peaks(), strict=True) if peak} == used


def test_app_that_names_a_gpu_by_number_still_runs(make_app, install_gpus):
    install_gpus(gpu("a", 4000), gpu("b", 4000))
    app = make_app(
        top="import cuda", train="with cuda.tensor(9, device=1) as name: note('on', name)"
    )
    app.simulate(3)
    assert not app.observer.failures
    assert app.notes("on") == ["b"] * 6
    assert "names GPUs by number" in app.observer.notices


def test_app_that_starts_cuda_on_import_is_not_forked(make_app, install_gpus):
    install_gpus(gpu("a", 4000))
    app = make_app(
        top="import cuda\nwith cuda.tensor(1): importer = os.getpid()",
        train="assert importer == os.getpid()",
    )
    app.simulate(2, verbose=True)
    assert not app.observer.failures
    assert "importing the app starts CUDA" in app.observer.output
