import math

import pytest

from umbel.errors import InputError
from umbel.splitting.search.api import plan_split


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "give --nodes or --fleet"),
        ({"nodes": 256}, "from 1 to 255"),
        ({"nodes": 2, "layout": "tilling"}, "choose best, tiling"),
        ({"nodes": 2, "imbalance": -1}, "--imbalance is"),
        ({"nodes": 2, "memory_weight": math.nan}, "--memory-weight is"),
        ({"nodes": 2, "sensors": {0: "0-4"}}, "from 0 to 3"),
        ({"nodes": 2, "sensors": {0: "0-1", 1: "1"}}, "sense input 1"),
        ({"nodes": 2, "sensors": {"nod-1": "0"}}, 'did you mean "node-1"'),
        ({"nodes": 2, "sensors": 3}, "needs 3 nodes"),
        ({"nodes": 2, "private_inputs": True}, "give --sensors"),
        ({"nodes": 2, "sensors": 1, "private_inputs": True, "imbalance": 0}, "must hold 8 weights"),
        ({"fewest": True}, "needs the nodes' memory"),
        ({"nodes": 2, "packet_size": 8}, "--packet-size is 8"),
        ({"fleet": "four-pis", "nodes": 9}, "--nodes is 9"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        plan_split([4, 2], steps=100, **settings)


def test_a_huge_network_is_refused_before_it_is_built():
    with pytest.raises(InputError, match="900,000,000 weights"):
        plan_split([30_000, 30_000], nodes=2)
