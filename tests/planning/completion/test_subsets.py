import math
from collections import deque
from pathlib import Path

import numpy as np
import pytest

import umbel
from tests.apps import fleet_file
from umbel.fleet.file import read_fleet
from umbel.planning.completion.round_bound import worst_case_rounds
from umbel.planning.completion.subsets import searched_subsets
from umbel.planning.completion.unequal import UnequalDevices


def random_fleet(rng, size):
    devices = []
    for number in range(size):
        link = f"snr_up = {rng.uniform(0, 30)}\nsnr_down = {rng.uniform(0, 30)}"
        if rng.random() < 0.4:
            up, down = 10 ** rng.uniform(6, 8, 2)
            link = f"uplink = {up}\ndownlink = {down}\nlatency = {rng.uniform(0, 0.1)}"
        devices.append(f'[[device]]\nname = "d{number}"\nspeed = {rng.lognormal()}\n{link}\n')
    return fleet_file("".join(devices))


def fastest_by_branch_and_bound(phases, size):
    """The time of the best of all subsets.

    A further device never makes the rounds fewer or their messages quicker. So where a subset's
    messages alone take longer than the best time, the subsets that contain it are skipped.
    """
    best, pending = math.inf, deque((device,) for device in range(size))
    while pending:
        seconds = phases(members := pending.popleft())
        best = min(best, sum(seconds))
        if seconds.upload + seconds.multicast <= best:
            pending.extend((*members, device) for device in range(members[-1] + 1, size))
    return best


@pytest.mark.parametrize(
    ("seed", "size"), [*((seed, 8) for seed in range(8)), (9, 11), (10, 12), (12, 13)]
)
def test_search_finds_what_trying_every_subset_finds(seed, size):
    rng = np.random.default_rng(seed)
    channel = ("jensen", "retransmit")[seed % 2]
    scenario = umbel.Scenario(channel=channel, example_bits=10 ** rng.uniform(3, 6))
    devices = UnequalDevices(scenario, read_fleet(Path(random_fleet(rng, size))), has_snr=False)
    rounds = worst_case_rounds(scenario, np.arange(size) + 1.0)

    def phases(members):
        return devices.phases(members, rounds[len(members) - 1])

    found = min(sum(phases(members)) for members in searched_subsets(devices, rounds))
    assert found == fastest_by_branch_and_bound(phases, size)
