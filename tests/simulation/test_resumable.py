"""`umbel.resumable` in a simulation."""

from pathlib import Path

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
ZIPPED = "zip(umbel.resumable(context, 5), [1, 1, 1, 2, 2])"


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


def test_variable_that_only_some_rounds_set_is_kept_and_the_replies_are_not(make_app):
    step = "number == 4 and crash_once('crash')\n        if number == 1: anchor = [last]"
    app = make_app(main=LOOP % (step, "total += anchor[0]"))
    assert assert_resumes(app, 2) == "resuming after round 3\n"
    assert not any(b"main.replies" in blob.read_bytes() for blob in Path("run").rglob("*.blob"))


def test_iterator_around_the_rounds_has_the_run_computed_again(make_app):
    main = LOOP % ("total += rate; number == 4 and crash_once('crash')", "")
    main = main.replace("number in umbel.resumable(context, 5)", f"number, rate in {ZIPPED}")
    assert "such as zip" in assert_resumes(make_app(main=main), 2)


def test_loop_that_follows_a_strategy_gives_the_final_weights(make_app):
    main = LOOP.replace("total = 0", "total = 9; FedAvg(1, 0).start(grid, model(), 1)") % ("", "")
    assert make_app(main=main).simulate(2).weights()["w"][0] > 9
