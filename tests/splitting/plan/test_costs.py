import pytest

from tests.splitting.cases import REFERENCE
from umbel.splitting.search.api import cost_split, plan_split


@pytest.mark.parametrize("name", REFERENCE["assignments"])
def test_section_5_matches_the_reference(name):
    case = REFERENCE["assignments"][name]
    plan = cost_split(case["assignment"], nodes=case["nodes"])
    for figure in ("rx", "tx", "memory", "weights"):
        assert [getattr(node, figure) for node in plan.nodes] == case[figure]
    assert (plan.cost, plan.sink.rx) == (case["objective_k0"], case["sink_rx"])
    assert cost_split(plan, memory_weight=1).cost == case["objective_k1"]
    assert plan.lower_bound <= plan.cost


def test_an_owner_adds_up_a_neuron_and_broadcasts_it():
    # Three nodes make each of the two hidden neurons and the output, and all read a hidden one.
    assignment = [[[0, 1, 2], [0, 1, 2]], [[0, 1], [2, 0], [1, 2]]]
    direct, owner = cost_split(assignment), cost_split(assignment, protocol="owner")
    inputs, output_sums = 3, 6
    assert sum(node.rx for node in direct.nodes) == inputs + 2 * 3 * 2
    assert sum(node.rx for node in owner.nodes) == inputs + 2 * (2 + 2) + output_sums - 3
    assert (direct.sink.rx, owner.sink.rx) == (output_sums, 3)


def test_a_sensed_input_is_free_at_home_and_one_broadcast_for_the_others():
    at_home = plan_split([4, 2], nodes=2, layout="columns", sensors=2)
    assert [(node.rx, node.tx) for node in at_home.nodes] == [(0, 2), (0, 2)]
    shared = plan_split([4, 2], nodes=2, layout="vertical", sensors={0: [0, 1, 2]})
    assert [(node.rx, node.tx) for node in shared.nodes] == [(1, 4), (4, 1)]
    assert (at_home.sink.tx, shared.sink.tx) == (0, 1)
