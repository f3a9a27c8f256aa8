import shutil
from pathlib import Path

import pytest

import umbel
from tests.apps import fleet_file
from umbel.simulation.sweeps.factors import Measurement, Work, assign_factors

# The key `timeout` stands for the local epochs, and `fraction` for a learning rate.
CLIENT = """
    app = ClientApp()

    def reply(message, passes):
        for _ in range(passes):
            for _ in range(100):
                hashlib.pbkdf2_hmac("sha256", b"", b"", 100)
        metrics = MetricRecord({"num-examples": 10})
        content = RecordDict({"arrays": model(np.random.rand(3)), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.train()
    def train(message, context):
        note("calls")
        return reply(message, context.run_config["timeout"])

    @app.evaluate()
    def evaluate(message, context):
        return reply(message, 1)
"""
MAIN = """
    assert config["timeout"] > 0
    FedAvg(fraction_evaluate=config["rounds"] - 1).start(grid, model(), config["rounds"])
"""


@pytest.fixture
def app(make_app):
    return make_app(client=CLIENT, main=MAIN)


def fleet_with(figure):
    return fleet_file(f'device = [{{name = "pi", count = 12, {figure}}}]')


def times(result):
    return [run.simulated_seconds for run in result.runs]


def test_more_epochs_take_longer_to_train_and_the_base_keeps_the_fleets_time(app):
    options = {"fleet": fleet_with('compute = "100ms"'), "run_config": "rounds=1 timeout=1"}
    result = umbel.sweep(app.path, vary=["timeout=1,10", "fraction=0.1,1.0"], **options)
    one, same, ten, same_ten = times(result)
    assert one == same == 1.0
    assert 3 < ten == same_ten < 20  # CPU time, however busy the machine is


def test_example_time_is_scaled_too_but_not_for_evaluation(app):
    options = {"fleet": fleet_with("speed = 1"), "example_time": 0.3, "run_config": "timeout=1"}
    (run,) = umbel.sweep(app.path, vary="timeout=5", **options).runs
    assert run.timing["train_factor"] > 2
    assert run.simulated_seconds == pytest.approx(2 * (3 * run.timing["train_factor"] + 1))


def test_calibration_is_remembered_by_the_user_and_by_the_folder(app, tmp_path):
    options = {"fleet": fleet_with("speed = 0.1"), "select": "utility", "deadline": "auto"}
    varied = {"run_config": "rounds=1 timeout=1", "vary": "timeout=4", **options}
    (first,) = umbel.sweep(app.path, out="first", **varied).runs
    calls = len(app.notes("calls"))
    assert times(umbel.sweep(app.path, out="second", **varied)) == [first.simulated_seconds]
    shutil.rmtree(tmp_path / "cache")
    assert umbel.sweep(app.path, out="first", seeds=2, **varied).runs[1].timing == first.timing
    assert len(app.notes("calls")) == calls + 2 * 12  # and so no pilot
    alone = app.simulate(run_config="rounds=1 timeout=4", **options, **first.timing)
    assert alone.simulated_seconds == first.simulated_seconds
    assert alone.weights_sha256 == first.weights_sha256


def test_setting_whose_pilot_fails_has_failed_but_the_base_must_not(app):
    options = {"fleet": fleet_with("compute = 1"), "vary": "timeout=0,1"}
    result = umbel.sweep(app.path, run_config="rounds=1 timeout=1", **options)
    assert [run.state for run in result.runs] == ["failed", "done"]
    assert umbel.write_report(result.folder).runs[0].state == "failed"
    with pytest.raises(umbel.RunError, match="AssertionError") as raised:
        umbel.sweep(app.path, run_config="timeout=0", **options)
    assert "give those with --run-config" in raised.value.__notes__[0]


def test_damaged_cache_is_measured_again(app):
    options = {"fleet": fleet_with("speed = 1"), "run_config": "rounds=1 timeout=1"}
    umbel.sweep(app.path, **options)
    (file,) = Path("cache/umbel/calibrations").iterdir()
    file.write_text('{"example_seconds": -1}')
    assert umbel.sweep(app.path, **options).runs[0].timing["example_time"] > 0


def factors_of(known=None, **configs):
    measured = {
        key: Measurement({0: seconds}, {0: lines} if lines else {}, size)
        for key, (seconds, lines, size) in {"base": (1, 100, 1), **configs}.items()
    }
    works = assign_factors(measured, "base", known or {})
    return [works[key].factor for key in configs]


def test_time_alone_is_no_difference_unless_it_is_large():
    assert factors_of(a=(1.4, 100, 1), b=(0.7, 101, 1), native=(4, 100, 1)) == [1, 1, 4]


@pytest.mark.parametrize(("pilots", "factor"), [([1.7, 1.0, 1.6], 1), ([0.8, 1.2, 0.9], 0.5)])
def test_one_quiet_moment_on_a_busy_machine_is_not_less_work(pilots, factor):
    measured = {
        key: Measurement({0: min(seconds)}, {0: 100}, 1, seconds)
        for key, seconds in {"base": [1.6, 1.7, 1.6], "other": pilots}.items()
    }
    assert assign_factors(measured, "base", {})["other"].factor == factor


def test_lines_give_the_factor_where_the_time_bears_them_out():
    assert factors_of(a=(1.2, 105, 1), b=(1.1, 123, 1), c=(6, 1000, 1)) == [1.05, 1.23, 6]


def test_equal_work_gets_one_factor_and_keeps_the_one_that_it_had():
    assert factors_of(a=(6, 1000, 1), b=(7, 1000, 1)) == [6, 6]
    assert factors_of({"old": Work(5.5, 10, 1)}, new=(7, 1000, 1)) == [5.5]


def test_larger_model_has_its_own_factor_but_never_a_little_less():
    assert factors_of(a=(1.3, 100, 2)) == [1.3]
    assert factors_of(a=(0.9, 100, 2)) == [1]


def test_without_counts_close_times_are_equal():
    assert factors_of(a=(1.2, 0, 1), b=(1.4, 0, 1)) == [1, 1.4]
