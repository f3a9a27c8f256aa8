import umbel
from tests.report.folders import DONE, scores, write_run


def test_comparison_races_to_a_level_that_all_reached():
    slow = scores("accuracy", [0.5, 0.7, 0.9], 10)
    quick = scores("accuracy", [0.6, 0.8, 0.7], 3)
    runs = [
        write_run("a/run", [*slow, DONE], rules={"select": "random"}),
        write_run("b/run", quick, rules={"select": "utility"}),
    ]
    assert umbel.write_report([*runs, "a/run/"]).findings == (
        'The best last server accuracy is 0.9, for "a/run", against 0.7 for "b/run".',
        '"b/run" reached 0.8 in server accuracy first: after 6 s of simulated time, against 30 s '
        'for "a/run" (5.0x).',
        "With one run of each setting, any difference may be chance; run more seeds to tell.",
        "The settings differ in --select.",
        '"b/run" was killed.',
    )


def test_metric_of_unknown_direction_has_no_winner():
    runs = [write_run(f"run{n}", [*scores("drift", [n]), DONE]) for n in (1, 2)]
    assert umbel.write_report(runs).findings == (
        'The highest last server drift is 2, for "run2", against 1 for "run1".',
        "The runs have the same settings.",
    )
