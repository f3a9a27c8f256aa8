"""The aggregator's role moves to the node with the best links, and the handover is charged."""

import json
from pathlib import Path

import pytest

from tests.apps import fleet_file, run_umbel

FIG_1 = """\
,N1,N2,N3,N4
N1,-,237,256,242
N2,229,-,43,51
N3,252,40,-,37
N4,257,64,54,-
"""
HALF = {"run_config": {"fraction": 0.5, "rounds": 4}}


def aggregators_and_clients(result):
    return [(finished.aggregator, finished.clients) for finished in result.rounds]


@pytest.mark.parametrize("threshold", [None, "200ms"])
def test_fig_1_n1_picks_n2_and_n3_the_role_moves_and_n2_picks_n3_and_n4(make_app, threshold):
    app = make_app()
    result = app.simulate(fleet="four-pis", select="latency", max_latency=threshold, **HALF)
    assert aggregators_and_clients(result) == [("N1", (1, 2)), *[("N2", (2, 3))] * 3]
    assert "moves from N1 (mean latency 249 ms) to N2 (mean latency 119 ms)" in app.observer.notices
    assert "never picked 1 of the 4 clients, so their data is unused" in app.observer.notices


def test_bare_matrix_does_the_same_from_the_command_line_and_the_handover_is_charged(make_app):
    Path("fig1.csv").write_text(FIG_1)
    flags = [
        "--fleet",
        "fig1.csv",
        "--select",
        "latency",
        "--example-time",
        "0",
        "--json",
        "--run-config",
    ]
    finished = run_umbel("simulate", make_app().path, *flags, "fraction=0.5 rounds=3")
    rounds = json.loads(finished.stdout)["rounds"]
    assert [r["clients"] for r in rounds] == [[1, 2], [2, 3], [2, 3]]
    assert [r["simulated_seconds"] for r in rounds] == pytest.approx([0.252, 0.229 + 0.064, 0.064])
    assert rounds[1]["download_bytes"] > rounds[2]["download_bytes"]


def test_handover_carries_the_strategys_state_over_the_link(make_app):
    app = make_app(
        main="""
        strategy = FedAvg(fraction_evaluate=0)
        strategy.momentum = np.zeros(100_000, "u1")
        strategy.start(grid, model(), 3)
        """
    )
    fleet = """
        device = [{name = "far", count = 3, compute = 0, uplink = "100kB/s"}]
        latency = [{ms = [[0, 900, 900], [900, 0, 9], [900, 9, 0]]}]
    """
    _, moving, settled = app.simulate(fleet=fleet_file(fleet)).rounds
    assert moving.simulated_seconds - settled.simulated_seconds == pytest.approx(1.9, abs=0.01)


def test_role_can_be_pinned(make_app):
    result = make_app().simulate(fleet="four-pis", select="latency", move_above="never", **HALF)
    assert {aggregator for aggregator, _ in aggregators_and_clients(result)} == {"N1"}


@pytest.mark.parametrize("evaluates", [0, 1])
def test_aggregator_that_is_cut_off_loses_the_role_and_the_dead_node_trains_no_more(
    make_app, evaluates
):
    app = make_app(
        main=f"FedAvg(1, {evaluates}).start(grid, model(), 4)",
    )
    fleet = """
        device = [{name = "a", compute = 1}, {name = "b", compute = 1}, {name = "c", compute = 1}]
        latency = [{ms = [[0, 10, 10], [10, 0, 10], [10, 10, 0]]}]
        link = [
            {at = 1.5, from = "a", to = "b", loss = 1}, {at = 1.5, from = "a", to = "c", loss = 1}
        ]
    """
    result = app.simulate(fleet=fleet_file(fleet))
    assert aggregators_and_clients(result)[-1] == ("b", (1, 2))
    assert result.simulated_seconds < 20
    assert "moves from a (cut off) to b" in app.observer.notices
