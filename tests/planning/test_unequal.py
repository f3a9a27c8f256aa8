import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import umbel
from tests.apps import fleet_file
from umbel.fleet.file import read_fleet
from umbel.planning.bound import worst_case_rounds
from umbel.planning.channels import mixed
from umbel.planning.shards import best_shares
from umbel.planning.subsets import searched_subsets
from umbel.planning.unequal import UnequalDevices


def random_fleet(rng, size):
    devices = []
    for number in range(size):
        link = f"snr_up = {rng.uniform(0, 30)}\nsnr_down = {rng.uniform(0, 30)}"
        if rng.random() < 0.4:
            up, down = 10 ** rng.uniform(6, 8, 2)
            link = f"uplink = {up}\ndownlink = {down}\nlatency = {rng.uniform(0, 0.1)}"
        devices.append(f'[[device]]\nname = "d{number}"\nspeed = {rng.lognormal()}\n{link}\n')
    return fleet_file("".join(devices))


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


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_shares_solve_the_linear_programme(seed, size):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["radio", "wired", "server"], size, p=[0.45, 0.45, 0.1])
    is_radio, is_wired = kinds == "radio", kinds == "wired"
    computing = rng.lognormal(0, 1.5, size)
    receiving = rng.lognormal(0, 1.5, size) * (is_radio | is_wired * (rng.random(size) < 0.8))
    serving = rng.choice([0, rng.lognormal()])
    hands = np.vstack([np.diag(receiving), receiving * is_radio, serving * is_wired])
    limits = [[*row, -1, 0] for row in hands] + [[*row, 0, -1] for row in np.diag(computing)]
    best = linprog([0] * size + [1, 1], limits, np.zeros(len(limits)), [[1] * size + [0, 0]], [1])
    shares = best_shares(computing, receiving, is_radio, is_wired, serving)
    assert shares.sum() == pytest.approx(1)
    assert (hands @ shares).max() + (computing * shares).max() == pytest.approx(best.fun)


@pytest.mark.parametrize(
    ("seed", "size"), [*((seed, 8) for seed in range(8)), (9, 11), (10, 12), (12, 13)]
)
def test_search_finds_what_trying_every_subset_finds(seed, size):
    rng = np.random.default_rng(seed)
    channel = ("jensen", "retransmit")[seed % 2]
    scenario = umbel.Scenario(channel=channel, example_bits=10 ** rng.uniform(3, 6))
    devices = UnequalDevices(scenario, read_fleet(Path(random_fleet(rng, size))), has_snr=False)
    rounds = worst_case_rounds(scenario, np.arange(size) + 1.0)

    def seconds(members):
        return sum(devices.phases(members, rounds[len(members) - 1]))

    every = (c for count in range(size) for c in itertools.combinations(range(size), count + 1))
    assert min(map(seconds, searched_subsets(devices, rounds))) == min(map(seconds, every))


def test_unequal_radios_take_the_time_that_drawn_fades_take():
    snrs, rng = np.array([0.5, 4, 300]), np.random.default_rng(0)
    upload, band = mixed.upload("retransmit", 1, snrs)
    for transfer, loads in ((upload, 1 / band), (mixed.multicast("retransmit", 1, snrs), 1)):
        attempt = transfer.seconds[0]
        is_through = np.log2(1 + rng.exponential(snrs, (40, 30_000, 3))) >= loads / attempt
        drawn = attempt * (is_through.argmax(axis=0).max(axis=1) + 1)
        assert drawn.mean() == pytest.approx(transfer.mean, rel=0.01)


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
