"""`--resume` with more rounds, or with another target."""

import json
import shutil
from pathlib import Path

import pytest

import umbel
from tests.apps import events, fleet_file
from tests.servers import app_with
from tests.simulation.resumes import crash, outcome, unbroken

# The strategy scales each mean by the expression that a test fills in.
SCALED = """
    class Scaled(FedAvg):
        def aggregate_train(self, round, replies):
            mean, _ = super().aggregate_train(round, replies)
            note("aggregated", round)
            round == 4 and crash_once("crash")
            return model(mean["w"].numpy() * (%s)), MetricRecord({"level": round})

    strategy = Scaled(1, 0)
    %s
    strategy.start(grid, model(), config["rounds"])
    note("afterwards", getattr(strategy, "total", None))
"""


def scaled_app(make_app, factor="0.9", setup="", *, crashes=False):
    app = make_app(main=SCALED % (factor, setup), train="weights += np.random.rand(3)")
    if not crashes:
        app.note("crash")
    return app


def run(app, rounds, **options):
    return app.simulate(3, out="run", resume=True, run_config={"rounds": rounds}, **options)


def whole(app, rounds, **options):
    return app.simulate(3, run_config={"rounds": rounds}, **options)


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def assert_refused(app, message, **options):
    before = contents()
    with pytest.raises(umbel.InputError, match=message):
        app.simulate(3, out="run", resume=True, **options)
    assert contents() == before


@pytest.mark.parametrize("server", ["start", "legacy", "subclass", "workflow", "resumable"])
def test_finished_run_is_extended_to_the_bits_of_a_longer_one(make_app, server):
    app = app_with(make_app, server)
    fleet = fleet_file('device = [{name = "pi", count = 3, compute = 1, compute_spread = 1}]')
    expected = outcome(app, whole(app, 5, fleet=fleet))
    run(app, 3, fleet=fleet)
    assert outcome(app, run(app, 5, fleet=fleet)) == expected
    assert "Only round 3 was checked" in app.observer.notices
    assert [event["round"] for event in events("run", "round")] == [1, 2, 3, 4, 5]
    assert json.loads(Path("run/run.json").read_text())["app"]["run_config"]["rounds"] == 5
    assert run(app, 5, fleet=fleet).weights_sha256 == expected[0]
    assert "complete already" in app.observer.notices


def test_run_is_extended_again_and_again_from_its_first_round(make_app):
    app = scaled_app(make_app)
    expected = whole(app, 10).weights_sha256
    assert [run(app, rounds).weights_sha256 for rounds in (1, 2, 10)][-1] == expected


def test_unfinished_run_is_extended_and_no_earlier_round_is_repeated(make_app):
    app = scaled_app(make_app, crashes=True)
    expected = unbroken(app, 3, run_config="rounds=7")
    crash(app, 3, run_config="rounds=5")
    assert outcome(app, run(app, 7)) == expected
    assert app.notes("aggregated") == [1, 2, 3, 4, 3, 3, 4, 5, 6, 7]


def test_number_of_rounds_that_the_strategy_only_holds_is_not_restored(make_app):
    setup = "strategy.total, strategy.folder = config['rounds'], Path(str(time.time()))"
    app = scaled_app(make_app, "2 if round == self.total > 3 else 1", setup, crashes=True)
    expected = unbroken(app, 3, run_config="rounds=6")
    run(app, 3)
    with pytest.raises(umbel.RunError, match="SIGKILL"):  # before the extension's first commit
        run(app, 6)
    assert_refused(app, "6 rounds, which is no more", run_config="rounds=6 timeout=3601")
    assert outcome(app, run(app, 6)) == expected


@pytest.mark.parametrize(
    ("factor", "setup", "message"),
    [
        ("round / config['rounds']", "", "round 3 then gives other weights"),
        ("round / self.total", "strategy.total = config['rounds']", "gives other weights"),
        ("self.rates[round]", "strategy.rates = np.linspace(1, 2, 9 * config['rounds'])", "rates"),
        ("left.pop()", "left = list(range(config['rounds']))", "another value in .*left"),
        (
            "schedule.step() or schedule.get_last_lr()[0]",
            "import torch; sgd = torch.optim.SGD([torch.zeros(1)], 1.0); sgd.step(); "
            "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, config['rounds'], 0.1)",
            "gives other weights",
        ),
    ],
    ids=["run config", "attribute", "array", "list that is used up", "scheduler"],
)
def test_schedule_is_refused_and_the_run_stays_as_it_was(make_app, factor, setup, message):
    app = scaled_app(make_app, factor, setup)
    run(app, 3)
    assert_refused(app, f"rounds was 3 and is now 5, but .*{message}", run_config="rounds=5")


def test_trial_leaves_the_clients_states_on_disk_alone(make_app):
    train = """
        own = context.state["own"]["w"].numpy() if context.state else np.zeros(50_000)
        context.state["own"] = model(own + np.random.rand() + (context.run_config["rounds"] == 9))
        weights += context.state["own"]["w"].numpy()[0]
    """
    app = make_app(train=train)
    run(app, 2)
    assert_refused(app, "gives other weights", run_config="rounds=9")
    assert run(app, 4).weights_sha256 == whole(app, 4).weights_sha256


def test_key_is_not_taken_for_the_rounds_by_its_name(make_app):
    app = make_app(main='FedAvg(1, 0).start(grid, model(), config["timeout"] - 3598)')
    app.simulate(3, out="run")
    assert_refused(app, "asks for 2 rounds, which is no more", run_config="rounds=5")
    assert_refused(app, "which is no more", run_config="rounds=5", force=True)
    assert_refused(app, "Give the same settings", run_config="rounds=5 timeout=3601")
    assert len(app.simulate(3, out="run", resume=True, run_config="timeout=3601").rounds) == 3


def test_only_the_last_loop_may_grow(make_app):
    main = """
        first = FedAvg(1, 0).start(grid, model(), config["timeout"] - 3598)
        FedAvg(1, 0).start(grid, first.arrays, config["rounds"])
    """
    app = make_app(main=main)
    app.simulate(3, out="run")
    assert_refused(app, "a later loop has begun", run_config="timeout=3601")
    assert run(app, 4).weights()["w"][0] == 6


def test_app_that_does_not_repeat_is_extended_only_by_force(make_app):
    app = scaled_app(make_app, "random.SystemRandom().random()")
    run(app, 2)
    assert_refused(app, "cannot check.*--force", run_config="rounds=3")
    assert len(run(app, 3, force=True).rounds) == 3
    assert "extended unchecked" in app.observer.notices


def test_loop_without_checkpoints_is_not_run_over(make_app):
    app = app_with(make_app, "own loop")
    run(app, 2)
    assert_refused(app, "no checkpoint from which", run_config="rounds=3")


def test_app_that_fails_in_the_trial_leaves_the_run_complete(make_app):
    app = scaled_app(make_app, setup="assert config['rounds'] < 5, 'too many'")
    run(app, 2)
    before = contents()
    with pytest.raises(umbel.RunError, match="too many"):
        run(app, 5)
    assert contents() == before


def test_run_of_an_earlier_release_needs_force():
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", ".", dirs_exist_ok=True)
    with Path("app/pyproject.toml").open("a") as file:
        file.write("[tool.flwr.app.config]\nrounds = 4")
    options = {"fleet": "fleet.toml", "select": "utility", "deadline": "auto"}
    options |= {"out": "run", "resume": True}
    with pytest.raises(umbel.InputError, match=r"too old.*--force"):
        umbel.simulate("app", **options)
    assert len(umbel.simulate("app", force=True, **options).rounds) == 4


def test_run_that_stopped_at_a_target_goes_on_to_a_harder_one_or_to_its_end(make_app):
    app = scaled_app(make_app)
    run(app, 6, target="level>=2")
    assert run(app, 6, target="level>1.5").reached.round == 2
    assert "complete already" in app.observer.notices
    assert_refused(app, "did you mean", run_config="rounds=6", target="levl>=4")
    assert outcome(app, run(app, 6, target="level>=4")) == outcome(app, whole(app, 4))
    assert_refused(app, "round 3, and has gone on", run_config="rounds=6", target="level>=3")
    assert outcome(app, run(app, 6)) == outcome(app, whole(app, 6))


def test_run_that_missed_its_target_is_extended_until_it_meets_it(make_app):
    app = scaled_app(make_app)
    assert run(app, 2, target="level>=4").reached is None
    assert run(app, 99, target="level>=4").weights_sha256 == whole(app, 4).weights_sha256
