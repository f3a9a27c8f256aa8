import pytest

from tests.splitting.cases import random_plan
from umbel.splitting.plan.footprint import sum_bytes
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.api import plan_split


def test_packets_and_bytes_count_headers():
    node = plan_split([12, 7], nodes=1).nodes[0]
    assert (node.rx_packets, node.rx_bytes) == (3, 12 * 4 + 3 * 8)
    assert (node.tx_packets, node.tx_bytes) == (2, 7 * 4 + 2 * 8)
    node = plan_split([12, 7], nodes=1, precision="int8").nodes[0]
    assert (node.rx_packets, node.rx_bytes, node.tx_bytes) == (1, 12 + 8, 7 + 8)


@pytest.mark.parametrize("inputs", [1, 2, 3, 516, 517, 60_000])
def test_an_int8_sum_has_just_the_bytes_that_it_needs(inputs):
    bits = 8 * sum_bytes("int8", inputs) - 1
    assert 2 ** (bits - 8) <= inputs * 127 * 128 < 2**bits


def test_pruned_weights_take_less_flash():
    dense, sparse = (summarise(random_plan([200, 100], 1, kept=kept)).nodes[0] for kept in (1, 0.1))
    assert dense.flash_bytes - sparse.flash_bytes > 0.8 * 4 * 200 * 100
