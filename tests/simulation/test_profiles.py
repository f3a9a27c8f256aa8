"""Each call of a run is profiled, and a later run can start from those profiles."""

import pytest

import umbel
from tests.apps import profiles

# The fourth call takes longer than the three before it together, however slow the machine is.
LAST_IS_LONGEST = """
    note("order", client)
    note("began", began := time.monotonic())
    if len(notes("order")) == 4:
        time.sleep(0.3 + began - notes("began")[0])
"""
ASK = "grid.send_and_receive(ask(grid))"


def test_longest_client_goes_first_once_it_is_known(make_app):
    app = make_app(train=LAST_IS_LONGEST, main=f"{ASK}; {ASK}")
    app.simulate(4, workers=1)
    order = app.notes("order")
    assert order[0] != order[3] == order[4]


def test_later_run_starts_from_stored_profiles(make_app):
    app = make_app(train=LAST_IS_LONGEST, main=ASK)
    earlier = app.simulate(4, workers=1)
    app.simulate(4, profiles=earlier.folder, workers=1)
    order = app.notes("order")
    assert order[0] != order[3] == order[4]


def test_damaged_profiles_are_refused_by_line(make_app):
    app = make_app()
    earlier = app.simulate(2)
    with (earlier.folder / "profiles.jsonl").open("a") as file:
        file.write('{"client": 0, "message_type": "train"}\n')
    with pytest.raises(umbel.InputError, match=r'line 5: "wall_seconds" must be a number'):
        app.simulate(2, profiles=earlier.folder)


def test_every_call_is_profiled(make_app):
    result = make_app(
        train="""
        if client == 0:
            compute(0.2)
        if client == 1:
            time.sleep(0.2)
        if client == 2:
            fill(150)
        """
    ).simulate(3, workers=1)
    calls = {(call["round"], call["client"]): call for call in profiles(result)}
    assert len(calls) == 6
    for number in (1, 2):
        busy, idle, big = (calls[number, client] for client in range(3))
        assert busy["cpu_seconds"] >= 0.2 > idle["cpu_seconds"]
        assert busy["cpu_load"] > 0.5 > idle["cpu_load"]
        assert big["peak_ram_bytes"] == pytest.approx(150e6, abs=10e6)
        assert busy["peak_ram_bytes"] < 10e6
    (summary,) = result.calls
    assert (summary.message_type, summary.calls) == ("train", 6)


def test_without_profiling_nothing_is_measured(make_app):
    result = make_app().simulate(4, profiling=False)
    assert (result.calls, profiles(result)) == ((), [])
    assert result.weights()["w"].tolist() == [3, 3, 3]
