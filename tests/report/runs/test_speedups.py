"""A report suggests `--buffer` and `--compress` only where they are accepted, and could help."""

import re
import textwrap
from dataclasses import replace

import pytest

import umbel
from tests.apps import fleet_file
from tests.report.folders import DONE, STORED_CLUSTER, round_, write_run
from umbel.report.runs.readers.events import RoundWaits
from umbel.report.runs.readers.node import read_node
from umbel.report.runs.sections import speedups

# Seven quick devices and a slow one, on links that take most of each call.
FLEET = """device = [
    {name = "quick", count = 7, compute = 0.1, uplink = "8kB/s"},
    {name = "slow", compute = 0.1, uplink = "1kB/s"},
]"""
OWN = """
    class Own(FedAvg):
        def aggregate_train(self, number, replies):
            return super().aggregate_train(number, replies)
    strategy = Own(1, 0)
"""
STEPS = """
    class Steps(FedAvg):
        def aggregate_train(self, number, replies):
            mean, metrics = super().aggregate_train(number, replies)
            return model(np.full(2000, 50, "f") + mean["w"].numpy()), metrics
    strategy = Steps(1, 0)
"""


def suggested(report):
    return re.findall(r"Try (--\w+ \w+)", " ".join(report.findings))


@pytest.mark.parametrize(
    ("strategy", "options", "expected"),
    [
        (
            OWN,
            {},
            ["--buffer 4", "--compress 4bit"],
        ),
        ("strategy = FedAvg(1, 0)", {"buffer": 4}, ["--compress 4bit"]),
        ("strategy = Bulyan(1, 0, num_malicious_nodes=1)", {"compress": "8bit"}, ["--buffer 7"]),
        ("strategy = DifferentialPrivacyClientSideFixedClipping(FedAvg(1, 0), 0.1, 9, 8)", {}, []),
        (STEPS, {}, ["--compress 4bit"]),
    ],
)
def test_run_records_what_it_waited_for_and_which_flags_its_app_accepts(
    make_app, strategy, options, expected
):
    main = f"""
from flwr.serverapp.strategy import Bulyan, DifferentialPrivacyClientSideFixedClipping
{textwrap.dedent(strategy)}
strategy.start(grid, model(np.full(2000, 50, "f")), 2)
"""
    train = "weights = weights - 50" if strategy is STEPS else ""
    result = make_app(main=main, train=train).simulate(fleet=fleet_file(FLEET), **options)
    report = umbel.write_report(result.folder)
    assert suggested(report) == expected
    assert "Training waited for links" in " ".join(report.findings)
    if not options:
        waits = result.rounds[0].waits
        assert waits["training_seconds"] == pytest.approx(8.3, abs=0.15)
        assert waits["reply_seconds"] == pytest.approx(2, abs=0.05)
        assert waits["link_share"] == pytest.approx(0.95, abs=0.01)


def test_nothing_is_suggested_for_waits_that_are_a_small_part_of_the_rounds():
    waits = {"training_seconds": 10, "reply_seconds": 6, "link_share": 0.5}
    waits |= {"buffer": 2, "can_compress": True}

    def flags(seconds):
        events = [round_(1, range(4), simulated_seconds=seconds, waits=waits), DONE]
        return suggested(umbel.write_report(write_run(f"run-{seconds}", events)))

    assert flags(10) == ["--buffer 2", "--compress 4bit"]
    assert flags(15) == ["--compress 4bit"]
    assert flags(20) == []


def test_on_a_cluster_the_time_on_links_comes_from_the_measured_rates():
    run = read_node(STORED_CLUSTER / "a", None, "a")
    waits = RoundWaits(training_seconds=10, reply_seconds=10, can_compress=True)
    update = {"participants": [0], "upload_bytes": 10**6, "aggregator": "other", "waits": waits}
    rounds = [run.rounds[0].model_copy(update=update | {"wall_seconds": 10})]

    def findings(uplink_bps):
        nodes = [replace(run.nodes[0], uplink_bps=uplink_bps, downlink_bps=8e6)]
        return [each.text for each in speedups.findings(replace(run, rounds=rounds, nodes=nodes))]

    waited, suggestion = findings(2e6)
    assert "took about 50% of a call's time" in waited
    assert suggestion.startswith("Try --compress 4bit")
    assert findings(8e6) == []
