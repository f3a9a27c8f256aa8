import pytest

from tests.splitting.cases import FEW_STEPS, REFERENCE, random_plan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.api import cost_split, plan_split


@pytest.mark.parametrize("case", REFERENCE["optima"], ids="N{0[N]}-k{0[k]}".format)
def test_every_known_optimum_is_reached(case):
    sizes, nodes = [case["N"]] * (case["L"] + 1), case["P"]
    plan = plan_split(sizes, nodes=nodes, memory_weight=case["k"], imbalance=0, steps=400_000)
    assert plan.lower_bound <= plan.cost == case["value"]
    held = [node.weights for node in plan.nodes]
    assert max(held) - min(held) <= 1


@pytest.mark.parametrize("case", REFERENCE["dense"], ids=lambda c: f"{c['sizes'][0]}-{c['nodes']}")
def test_the_default_is_as_cheap_as_the_best_known_layout(case):
    plan = plan_split(case["sizes"], nodes=case["nodes"], steps=FEW_STEPS)
    assert case["lower_bound_3pct"] <= plan.lower_bound <= plan.cost
    assert plan.cost <= case["best_found_3pct"]["max_comm"] <= case["best_tiling"]["max_comm"]
    assert max(node.weights for node in plan.nodes) <= case["cap_3pct"]


def test_the_solver_proves_what_counting_cannot():
    pruned = summarise(random_plan([4, 4, 3], 3, kept=0.7))
    plan = plan_split(pruned, nodes=3, steps=2_000_000)
    assert plan_split(pruned, nodes=3, layout="tiling").lower_bound < plan.lower_bound == plan.cost


def test_the_owner_protocol_is_cheaper_when_many_nodes_share_a_neuron():
    direct, owner = (
        plan_split([784, 128, 64, 10], nodes=64, protocol=protocol, steps=FEW_STEPS)
        for protocol in ("direct", "owner")
    )
    assert owner.cost <= 161 < direct.cost
    assert owner.sink.rx == 10


def test_more_nodes_than_weights_leave_some_idle():
    plan = plan_split([2, 2], nodes=6, imbalance=0, steps=FEW_STEPS)
    assert sorted(node.weights for node in plan.nodes) == [0, 0, 1, 1, 1, 1]
    assert cost_split(plan).cost == plan.cost == 2
