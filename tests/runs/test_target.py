import math
from dataclasses import astuple, replace

import pytest

from umbel.runs.events import Round
from umbel.runs.target import TargetProgress, read_target


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("accuracy>=0.9", "accuracy >= 0.9"),
        (" eval acc = 85% ", "eval acc >= 0.85"),
        ("train.loss=1e-2", "train loss <= 0.01"),
        ("server:f1<0.5", "server f1 < 0.5"),
    ],
)
def test_target_is_read(text, expected):
    assert str(read_target(text)) == expected


@pytest.mark.parametrize("text", ["a>=0.123456789012", "train.a b<1e-30", "a>20", "a<=1e+20"])
def test_text_of_a_target_reads_back_as_it(text):
    assert read_target(text).text == text


def test_percentage_is_met_by_its_own_fraction():
    assert all(read_target(f"a>={n / 10}%").is_met(n / 1000) for n in range(1000))


def rounds(*metrics):
    common = {"clients": (), "failed": 0, "failed_evaluations": 0, "wall_seconds": 0}
    sizes = {"simulated_seconds": 1.5, "download_bytes": 10, "upload_bytes": 1}
    return [Round(round=n, metrics=m, **common, **sizes) for n, m in enumerate(metrics, 1)]


def test_first_round_that_meets_it_is_given_with_the_totals_up_to_it():
    values = [math.nan, None, math.inf, "high", 2, 3, 4]
    progress = TargetProgress(read_target("a>2"), rounds(*({"train": {"a": v}} for v in values)))
    assert astuple(progress.reached) == (6, 9.0, 60, 6, "train.a", 3)


def test_round_without_its_evaluation_is_not_judged_by_its_training():
    both, training = {"train": {"a": 9}, "evaluate": {"a": 1}}, {"train": {"a": 9}}
    assert TargetProgress(read_target("a>=5"), rounds(both, training)).reached is None
    assert TargetProgress(read_target("train.a>=5"), rounds(both)).reached.round == 1


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("acuracy", True), ("Accuracy", True), ("val_accuracy", False), ("server.acuracy", False)],
)
def test_only_a_name_that_is_almost_a_known_one_counts_as_misspelt(metric, expected):
    progress = TargetProgress(read_target(f"{metric}>=1"), rounds({"train": {"accuracy": 0}}))
    assert progress.is_misspelt == expected


def test_training_does_not_stand_in_for_a_server_that_evaluates_every_few_rounds():
    first, second = rounds({"train": {"a": 9}}, {"train": {"a": 9}, "server": {"a": 3}})
    progress = TargetProgress(read_target("a>2"), [replace(first, initial_metrics={"a": 5})])
    assert (progress.reached, progress.is_misspelt, progress.has_other_metrics_only) == (
        None,
        False,
        False,
    )
    progress.add(second)
    assert (progress.reached.round, progress.reached.metric) == (2, "server.a")
