"""Wherever a ServerApp keeps its state, a resume gives an unbroken run's weights."""

from pathlib import Path

import pytest

import umbel
from tests.apps import events, profiles
from tests.simulation.resumes import assert_resumes, crash, outcome, unbroken

# `step(change)` stands for a server optimizer. The run is killed in round 5.
SERVER = """
{top}
app = ServerApp()

@app.main()
def main(grid, context):
    {setup}

    class Stepping(FedAvg):
        def aggregate_train(self, number, replies):
            number == 5 and crash_once("crash")
            note("aggregated", number)
            mean = super().aggregate_train(number, replies)[0]["w"].numpy()
            return model(mean + step(mean)), None

    Stepping(1, 0).start(grid, model(), 6)
"""
PLACES = """
import functools, io, torch
from sklearn.preprocessing import StandardScaler

LARGE = np.zeros(5000)
LOCK, LOG = threading.Lock(), io.TextIOWrapper(open(os.devnull, "wb"))
SCALER = StandardScaler()

def in_large_array(x):
    with LOCK:
        LARGE[:] = 0.9 * LARGE + x[0]
    print(x, file=LOG)
    return LARGE[-1]

def in_new_global(x):
    global velocity
    velocity = 0.9 * globals().get("velocity", 0) + x
    return velocity

def in_default(x, seen=[]):
    seen.append(x)
    return np.mean(seen)

def in_attribute(x):
    in_attribute.calls = getattr(in_attribute, "calls", 0) + 1
    return in_attribute.calls

class Counter:
    @classmethod
    @torch.no_grad()
    def in_class(cls, x):
        cls.count = getattr(cls, "count", 0) + 1
        return cls.count

def in_librarys_object(x):
    return SCALER.partial_fit([x]).mean_

def in_other_module(x):
    import early, late
    early.total += 1
    return early.total + late.count()

def in_optimizer():
    weight, optimizer = torch.nn.Parameter(torch.zeros(3)), None
    def step(x):
        nonlocal optimizer
        optimizer = optimizer or torch.optim.Adam([weight], 0.1)
        (weight * torch.tensor(x)).sum().backward()  # the gradient adds up
        optimizer.step()
        return weight.detach().numpy()
    return step

import early
STEPS = [in_large_array, in_new_global, in_default, in_attribute, Counter.in_class]
STEPS += [in_librarys_object, in_other_module, in_optimizer()]
"""
HIDDEN = "import functools\nstate = functools.cache(lambda: [0.0])"
HIDDEN_STEP = "step = lambda x: state().append(x[0]) or np.mean(state())"


def server(setup, top=""):
    return SERVER.format(top=top, setup=setup)


def test_state_in_modules_closures_and_optimizers_is_saved(make_app):
    app = make_app(server=server("step = lambda x: sum(f(x) for f in STEPS) / 100", PLACES))
    (app.path / "early.py").write_text("total = 0")
    (app.path / "late.py").write_text(
        "calls = []\ndef count(): return calls.append(1) or len(calls)"
    )
    assert assert_resumes(app, 2) == "resuming after round 4\n"
    assert app.notes("aggregated") == [1, 2, 3, 4, 4, 5, 6]


def test_redo_of_the_last_round_is_not_published(make_app):
    app = make_app(train="assert (client, round) != (0, 4)", server=server("step = abs"))
    crash(app, 2)
    result = app.simulate(2, out="run", resume=True)
    assert [event["round"] for event in events("run", "round")] == [1, 2, 3, 4, 5, 6]
    assert (len(profiles(result)), len(events("run", "failure"))) == (12, 1)
    assert not app.observer.failures


def test_state_that_was_missed_is_found_and_the_run_is_computed_again(make_app):
    app = make_app(server=server(HIDDEN_STEP, HIDDEN))
    assert "round 4 gives other weights when it is done again" in assert_resumes(app, 2)
    assert app.notes("aggregated") == [1, 2, 3, 4, 4, 4, 1, 2, 3, 4, 5, 6]
    assert [event["round"] for event in events("run", "round")] == [1, 2, 3, 4, 5, 6]


def test_redo_that_fails_for_lack_of_state_has_the_run_computed_again(make_app):
    step = "step = lambda x: state().append(1) or state()[notes('aggregated')[-1]]"
    assert "computed again" in assert_resumes(make_app(server=server(step, HIDDEN)), 2)


def test_checkpoints_are_kept_until_the_new_computation_has_caught_up(make_app):
    trip = "len(notes('aggregated')) == 8 and crash_once('again') or "
    app = make_app(server=server(HIDDEN_STEP.replace("x: ", f"x: {trip}"), HIDDEN))
    crash(app, 2)
    before = sorted(Path("run/checkpoints").iterdir())
    crash(app, 2, resume=True)
    assert sorted(Path("run/checkpoints").iterdir()) == before
    assert len(app.simulate(2, out="run", resume=True, force=True).rounds) == 6
    assert app.notes("aggregated")[8:] == [5, 6]


def test_state_that_cannot_be_saved_is_named_and_the_run_is_computed_again(make_app):
    app = make_app(
        server=server("rates = (1 / n for n in range(1, 9)); step = lambda _: next(rates)")
    )
    expected = unbroken(app, 2)
    crash(app, 2)
    assert "cannot hold server:main.<locals>.<lambda>.rates (generator)" in app.observer.notices
    assert outcome(app, app.simulate(2, out="run", resume=True)) == expected
    assert app.notes("aggregated") == [1, 2, 3, 4, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("setup", "erratic"),
    [
        ("step = lambda _: random.SystemRandom().random()", "its weights"),
        ("times = []; step = lambda _: times.append(time.time()) or 0", "server:main.<locals>"),
    ],
)
def test_app_that_does_not_repeat_goes_on_from_its_checkpoint(make_app, setup, erratic):
    app = make_app(server=server(setup))
    crash(app, 2)
    assert len(app.simulate(2, out="run", resume=True).rounds) == 6
    assert f"does not repeat: each run of round 4 differs in {erratic}" in app.observer.notices
    assert app.notes("aggregated") == [1, 2, 3, 4, 4, 4, 5, 6]


def test_data_and_a_scratch_model_are_not_written_again_in_every_round(make_app):
    main = """
    import torch

    net, test_set, loaded = torch.nn.Linear(500, 100, bias=False), torch.rand(2000, 500), {}

    def evaluate(number, arrays):
        blobs = [*Path(config["folder"]).glob("*.blob")]
        note("written", sum(b.stat().st_size for b in blobs if b.name not in notes("blobs")))
        [note("blobs", blob.name) for blob in blobs]
        net.weight.data = torch.tensor(arrays["w"].numpy())
        outputs = net(test_set + loaded.setdefault("more", test_set + 1))
        return MetricRecord({"loss": outputs.sum().item()})

    FedAvg(1, 0).start(grid, model(np.random.rand(100, 500).astype("f4")), 6, evaluate_fn=evaluate)
    """
    app = make_app(
        main=main.replace('config["folder"]', repr(str(Path("run/checkpoints").absolute())))
    )
    app.simulate(2, out="run")
    first, *later = app.notes("written")[2:]
    assert first == pytest.approx(4_000_000 + 200_000, rel=0.02)
    assert later == [pytest.approx(200_000, rel=0.15)] * 4


EARLY_STOPS = {
    "caught": "try:\n    {}\nexcept KeyError:\n    pass",
    "exit": "try:\n    {}\nexcept KeyError:\n    sys.exit()",
}
STOPPING = "FedAvg(1, 0).start(grid, model(), 50, evaluate_fn=lambda n, _: {0: None, 1: None}[n])"


@pytest.mark.parametrize("main", EARLY_STOPS.values(), ids=EARLY_STOPS)
def test_app_that_stops_early_by_an_exception_keeps_its_last_round(make_app, main):
    result = make_app(main=main.format(STOPPING)).simulate(3)
    assert ([r.round for r in result.rounds], result.weights()["w"][0]) == ([1, 2], 2)


def test_app_that_does_not_catch_it_fails_and_keeps_that_round_too(make_app):
    with pytest.raises(umbel.RunError, match="KeyError: 2"):
        make_app(main=STOPPING).simulate(3, out="run")
    assert (len(events("run", "round")), Path("run/weights.safetensors").exists()) == (2, True)


def test_loop_that_follows_an_early_stop_resumes(make_app):
    crashing = "lambda number, _: None if number < 3 else crash_once('crash')"
    second = f"FedAvg(1, 0).start(grid, model(), 4, evaluate_fn={crashing})"
    app = make_app(main=f"{EARLY_STOPS['caught'].format(STOPPING)}\n{second}")
    assert assert_resumes(app, 2) == "resuming after round 4\n"
