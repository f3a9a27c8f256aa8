from tests.report.folders import DONE, call, round_, write_run
from umbel.report.runs.readers.simulation import read_simulation
from umbel.report.runs.run_page import run_page
from umbel.report.runs.sections.lanes import lay_out_lanes

ROUNDS = [
    round_(1, [0, 1], staleness=[0, 0]),
    round_(2, [0, 1], staleness=[0, 0]),
    round_(3, [0, 1], staleness=[0, 0], evaluated_round=1),
    round_(4, [2, 3], staleness=[3, 3]),
]


def page_of(events, calls=()):
    return run_page(read_simulation(write_run("run", events, calls, rules={"buffer": 2}), "run"))


def test_page_shows_staleness_and_each_clients_share():
    page = page_of([*ROUNDS, DONE])
    texts = {finding.text: finding.is_warning for finding in page.findings}
    assert texts["Updates were 0.8 rounds stale on average, and 3 rounds at most."] is False
    assert texts[
        "Of the 4 clients that took part, the fastest 2 gave 75% of the updates, or 86% after the "
        "discount for staleness. The model may favour their data."
    ]
    (section,) = (section for section in page.sections if section.title == "Buffering")
    histogram, _, by_speed, listing, note = section.parts
    assert (histogram.traces[0]["x"], histogram.traces[0]["y"]) == ([0, 3], [6, 2])
    assert by_speed.traces[0]["y"] == [0, 37.5, 75, 87.5, 100]
    rows = list(zip(*(column.values for column in listing.columns), strict=True))
    assert rows[::3] == [("client 0", 3, 37.5, 42.86, 0), ("client 3", 1, 12.5, 7.14, 3)]
    assert "up to 2 rounds after" in note.text


def test_round_whose_staleness_does_not_fit_its_participants_is_a_damaged_line():
    page = page_of([round_(1), round_(2, [0, 1], staleness=[1]), DONE])
    assert any("staleness does not match" in finding.text for finding in page.findings)
    assert "Buffering" not in [section.title for section in page.sections]


def test_rounds_that_overlap_are_not_taken_for_a_resumption():
    resumed = {"event": "notice", "round": 2, "text": "resuming after round 2"}
    calls = [
        call(0, 1, round=1),
        call(1, 2, round=2),
        call(2, 1.5, 3, round=1),
        call(0, 0, round=3),
    ]
    run = write_run("run", [resumed, *ROUNDS], calls, rules={"buffer": 2})
    assert lay_out_lanes(read_simulation(run, "run")).resumptions == [4.5]
