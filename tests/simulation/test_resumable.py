"""`umbel.resumable` in a simulation."""

import umbel
from tests.simulation.resumes import assert_resumes

LOOP = """
    import umbel

    total = 0
    for number in umbel.resumable(context, 5):
        note("began", number)
        replies = grid.send_and_receive(ask(grid))
        last = replies[-1].content["arrays"]["w"].numpy()[0] + random.random()
        total += last
        context.state["arrays"] = model(np.full(3, total))
        context.state["metrics"] = MetricRecord({"total": total})
        %s
    %s
    note("afterwards", [number, last, total])
"""


def test_loop_goes_on_with_its_state_and_its_local_variables(make_app):
    app = make_app(main=LOOP % ("number == 4 and crash_once('crash')", ""))
    assert assert_resumes(app, 2) == "resuming after round 3\n"
    assert app.notes("began") == [1, 2, 3, 4, 3, 4, 5]


def test_code_after_the_loop_still_sees_the_last_rounds_variables(make_app):
    app = make_app(main=LOOP % ("", "crash_once('crash')"))
    assert_resumes(app, 2)
    expected = app.notes("afterwards")
    app.simulate(2, out="run", resume=True, force=True)
    assert (app.notes("afterwards"), app.notes("began")[5:]) == (expected * 2, [5])


def test_round_that_ends_with_a_break_counts(make_app):
    result = make_app(main=LOOP % ("if number == 2: break", "")).simulate(2)
    assert [r.metrics["server"]["total"] for r in result.rounds][1:] == [result.weights()["w"][0]]


def test_reply_that_is_pulled_in_a_later_round_has_the_run_computed_again(make_app):
    step = "grid.push_messages(ask(grid)); number == 4 and crash_once('crash')"
    assert "has yet to pull" in assert_resumes(make_app(main=LOOP % (step, "")), 2)


def test_elsewhere_it_is_a_range():
    assert umbel.resumable(None, 3) == range(1, 4)
