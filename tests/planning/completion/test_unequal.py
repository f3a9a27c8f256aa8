import pytest

import umbel
from tests.apps import fleet_file


@pytest.mark.parametrize("channel", ["jensen", "retransmit"])
def test_equal_devices_get_the_papers_plan(channel):
    fleet = fleet_file('[[device]]\nname = "d"\ncount = 12\nsnr = "10dB"')
    plan, paper = (
        umbel.plan(channel=channel, examples=27_720, max_devices=12, **more)
        for more in ({"fleet": fleet}, {})
    )
    assert [t.seconds for t in plan.curve] == pytest.approx([t.seconds for t in paper.curve])
    assert plan.p95_seconds == pytest.approx(paper.p95_seconds, rel=5e-3)
    count = paper.best.devices
    assert {share.examples for share in plan.shares} == {27_720 // count}
    assert [share.upload_hz for share in plan.shares] == pytest.approx([1e7 / count] * count)


def test_fast_devices_get_more_examples_and_faint_ones_more_band():
    fleet = fleet_file(
        """
        device = [
            { name = "fast", speed = 3, snr = "20dB" },
            { name = "faint", snr_up = "10dB", snr_down = "20dB" },
            { name = "hopeless", snr = "-20dB" },
            { name = "gone", speed = 100, snr = "30dB", loss = "100%" },
        ]
        """
    )
    plan = umbel.plan(fleet=fleet)
    fast, faint = plan.shares
    assert (fast.name, fast.examples, faint.name, faint.examples) == ("fast", 7500, "faint", 2500)
    assert faint.upload_hz > fast.upload_hz
    assert fast.upload_hz + faint.upload_hz == pytest.approx(1e7)
    assert "left out 1 device that cannot be reached" in plan.remarks


def test_own_links_cost_their_rates_their_loss_and_their_round_trip():
    fleet = fleet_file(
        'device = [{ name = "a", compute = "1us", uplink = "1Mbit/s", downlink = "10Mbit/s", '
        'latency = "40ms", loss = "50%" }]'
    )
    best = umbel.plan(fleet=fleet).best
    assert best.distribute_seconds == pytest.approx(2000)
    assert best.seconds == pytest.approx(2000 + best.rounds * (1 + 0.2 + 0.02 + 0.04))


def test_aggregator_computes_without_any_transfer():
    best = umbel.plan(fleet="four-pis", max_devices=1).best
    assert best.seconds == best.compute_seconds
