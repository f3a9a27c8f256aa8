import re
from pathlib import Path

import numpy as np
import pytest

from tests.splitting.cases import FEW_STEPS
from umbel.errors import InputError
from umbel.splitting.search.api import plan_split


def test_each_node_keeps_within_its_own_memory():
    Path("fleet.toml").write_text(
        'device = [{name = "small", count = 2, flash = "7KiB", ram = 400},'
        '{name = "large", flash = "32KiB", ram = "4KiB", traits = {senses = "0-9"}}]'
    )
    plan = plan_split([64, 32, 10], fleet="fleet.toml", steps=100_000)
    assert [node.name for node in plan.nodes] == ["small-0", "small-1", "large"]
    assert [node.ram_limit_bytes for node in plan.nodes] == [400, 400, 4096]
    for node in plan.nodes:
        assert node.flash_bytes <= node.flash_limit_bytes
        assert node.ram_bytes <= node.ram_limit_bytes
    assert plan.sink.tx == 54
    assert "theirs differ" in plan.remarks[0]


def test_ample_memory_leaves_the_shares_even():
    plan = plan_split([64, 32, 10], fleet="motes", nodes=4, steps=FEW_STEPS)
    assert max(node.weights for node in plan.nodes) <= 609


def test_private_inputs_never_go_on_the_air():
    plan = plan_split([16, 8, 4], nodes=5, sensors="2x2", private_inputs=True, steps=FEW_STEPS)
    quadrants = np.kron([[0, 1], [2, 3]], np.ones((2, 2))).ravel()
    assert (plan.assignment[0] == quadrants).all()
    assert plan.sink.tx == 0


def test_the_fewest_nodes_fit_and_one_less_does_not():
    limits = {"flash": "32KiB", "ram": "1KiB", "precision": "int8", "steps": FEW_STEPS}
    plan = plan_split([784, 128, 10], fewest=True, **limits)
    assert max(node.flash_bytes for node in plan.nodes) <= 32 * 1024
    assert max(node.ram_bytes for node in plan.nodes) <= 1024
    assert 4 <= len(plan.nodes) <= 6
    with pytest.raises(InputError, match="does not fit"):
        plan_split([784, 128, 10], nodes=len(plan.nodes) - 1, **limits)


def test_the_fewest_nodes_are_the_largest_and_the_sensors():
    Path("fleet.toml").write_text(
        'device = [{name = "small", count = 3, flash = "6KiB"}, {name = "large", flash = "64KiB"}]'
    )
    plan = plan_split(
        [64, 32, 10], fleet="fleet.toml", fewest=True, sensors={"small-1": "0-3"}, steps=FEW_STEPS
    )
    assert [node.name for node in plan.nodes] == ["small-1", "large"]


def test_when_nothing_fits_it_says_by_how_much():
    needed = plan_split([64, 32, 10], nodes=1).nodes[0].flash_bytes
    with pytest.raises(InputError, match=f"needs {needed:,} B of flash .* 7 B too little"):
        plan_split([64, 32, 10], nodes=1, flash=needed - 7)
    with pytest.raises(InputError, match=r"fit on 16 nodes: .* B of RAM .* B in all"):
        plan_split([64, 32, 10], fleet="motes", fewest=True, ram=250, steps=FEW_STEPS)
    assert plan_split([64, 32, 10], nodes=1, flash=needed).nodes[0].flash_limit_bytes == needed


def test_a_shortfall_is_that_of_an_even_plan_and_not_of_one_overfull_node():
    even = max(node.ram_bytes for node in plan_split([64, 32, 10], nodes=16, layout="tiling").nodes)
    with pytest.raises(InputError, match="B of RAM") as error:
        plan_split([64, 32, 10], nodes=16, ram=250, steps=FEW_STEPS)
    assert 250 < int(re.search(r"needs (\d+) B", str(error.value))[1]) <= even


def test_the_fewest_nodes_go_by_ram_as_well_as_by_flash():
    Path("fleet.toml").write_text(
        'device = [{name = "logger", flash = "256KB", ram = 200}, '
        '{name = "mica", flash = "128KB", ram = "4KB"}]'
    )
    plan = plan_split([64, 32, 10], fleet="fleet.toml", fewest=True, steps=FEW_STEPS)
    assert [node.name for node in plan.nodes] == ["mica"]


def test_a_baseline_needs_no_more_nodes_for_being_uneven():
    settings = {"flash": "128KB", "sensors": 4, "layout": "centralised", "steps": 100}
    assert len(plan_split([16, 8, 4], fewest=True, **settings).nodes) == 4
