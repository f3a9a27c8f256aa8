"""Differential privacy holds when replies are dropped, selected or resumed."""

import numpy as np
import pytest

import umbel
from tests.apps import fleet_file, profiles


def private(*, wanted=4, accountant="None", start="strategy.start(grid, model(), 2)"):
    return f"""
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private

    inner = FedAvg(1e-9, 0, min_train_nodes={wanted})
    strategy = Private(inner, 1e-6, 100, {wanted})
    strategy.accountant = {accountant}
    {start}
    """


SLOW_ONE = """device = [
    {name = "slow", compute = 1, latency = {"0s" = "99s", "5s" = "0s"}},
    {name = "pi", count = 3, compute = 1},
]"""


@pytest.mark.parametrize(
    ("train", "options"),
    [("weights[0] *= np.nan if (round, client) == (1, 0) else 1", {}), ("", {"deadline": 5})],
    ids=["screened", "late"],
)
def test_round_with_a_dropped_reply_is_not_released_with_too_little_noise(make_app, train, options):
    app = make_app(train=f"weights += 1; {train}", main=private())
    result = app.simulate(
        fleet=fleet_file(SLOW_ONE if options else SLOW_ONE.replace("99", "0")), **options
    )
    np.testing.assert_allclose(result.weights()["w"], 2.5, atol=1e-3)  # round 2 alone
    assert "privacy discards the round, since only 3 of the 4 replies" in app.observer.notices
    assert ("amplification" in app.observer.notices) == bool(options)


def test_over_selection_gives_the_wrapper_exactly_the_replies_that_it_counts_on(make_app):
    app = make_app(main=private(wanted=3, start="strategy.start(grid, model(), 1)"))
    result = app.simulate(fleet=fleet_file(SLOW_ONE), over_select=0.3)
    np.testing.assert_allclose(result.weights()["w"], 2, atol=1e-3)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"main": private()}, {"select": "utility"}, "differential privacy.*would leak"),
        (
            {"top": "from flwr.clientapp.mod import LocalDpMod\nmod = LocalDpMod(1, 1, 1, 0.1)"},
            {"select": "utility"},
            r"differential privacy \(LocalDpMod\)",
        ),
        ({"main": private(accountant="True")}, {"over_select": 0.5}, "accountant"),
    ],
)
def test_rule_that_would_weaken_privacy_is_refused(make_app, parts, options, message):
    with pytest.raises(umbel.InputError, match=message):
        make_app(**parts).simulate(8, fleet="phones", **options)


def test_noisy_model_is_committed_before_it_is_evaluated_and_is_never_made_twice(make_app):
    start = (
        "strategy.start(grid, model(), 3, evaluate_fn=lambda n, arrays: "
        'note("sent", arrays["w"].data.hex()) or (crash_once("x") if n == 2 else None))'
    )
    app = make_app(train="weights += np.frombuffer(os.urandom(3), 'u1')", main=private(start=start))
    with pytest.raises(umbel.RunError):
        app.simulate(4, out="run")
    result = app.simulate(4, out="run", resume=True)
    _, _, before, after, _ = app.notes("sent")
    assert before == after
    assert "does not repeat" in app.observer.notices
    assert [finished.participants for finished in result.rounds] == [(0, 1, 2, 3)] * 3
    assert [call["round"] for call in profiles(result)] == [1] * 4 + [2] * 4 + [3] * 4
    assert (result.folder / "checkpoints").stat().st_mode & 0o77 == 0


def test_check_of_a_resume_evaluates_no_second_noisy_model(make_app):
    start = (
        "strategy.start(grid, model(), 3, evaluate_fn=lambda n, arrays: "
        'note("sent", [n, arrays["w"].data.hex()]))'
    )
    train = 'weights += [*os.urandom(3)]; round == 3 and first_time("x") and stop()'
    top = "stop = lambda: os.kill(psutil.Process().parent().ppid(), signal.SIGKILL)"
    app = make_app(top=top, train=train, main=private(start=start))
    with pytest.raises(umbel.RunError, match="SIGKILL"):
        app.simulate(4, out="run")
    app.simulate(4, out="run", resume=True)
    assert [number for number, _ in app.notes("sent")] == [0, 1, 2, 3]


def test_nodes_that_are_offline_do_not_leave_the_noise_too_small(make_app):
    main = private().replace("FedAvg(1e-9, 0, min_train_nodes=4)", "FedAvg(1, 0)")
    app = make_app(train="weights += 1", main=main)
    fleet = """device = [
        {name = "on", count = 3, compute = 1}, {name = "off", compute = 1, availability = 0}
    ]"""
    with pytest.raises(umbel.RunError, match=r"nothing was trained.*Clipping discarded the round"):
        app.simulate(fleet=fleet_file(fleet))
    assert "discards the round, since only 3 of the 4" in app.observer.notices
