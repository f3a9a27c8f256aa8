import numpy as np
import pytest

from tests.splitting.cases import REFERENCE, random_plan
from umbel.errors import InputError
from umbel.splitting.plan.footprint import sum_bytes
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.api import cost_split, plan_split, split_figures


@pytest.mark.parametrize("name", REFERENCE["assignments"])
def test_section_5_matches_the_reference(name):
    case = REFERENCE["assignments"][name]
    plan = cost_split(case["assignment"], nodes=case["nodes"])
    for figure in ("rx", "tx", "memory", "weights"):
        assert [getattr(node, figure) for node in plan.nodes] == case[figure]
    assert (plan.cost, plan.sink.rx) == (case["objective_k0"], case["sink_rx"])
    assert cost_split(plan, memory_weight=1).cost == case["objective_k1"]
    assert plan.lower_bound <= plan.cost


def test_the_figures_match_section_4_and_show_the_trend_of_fig_5():
    figures = split_figures()
    for form in ("printed", "smooth"):
        for found, case in zip(getattr(figures, form), REFERENCE["section4"], strict=True):
            assert (found.depth, found.lower) == (case["l"], case["d"])
            wanted = [case[form][key] for key in ("u", "rx", "tx", "memory")]
            assert [found.upper, found.rx, found.tx, found.memory] == pytest.approx(wanted)
    assert np.corrcoef(np.transpose(figures.visited))[0, 1] < -0.5


@pytest.mark.parametrize("case", REFERENCE["dense"], ids=lambda c: f"{c['sizes'][0]}-{c['nodes']}")
def test_the_plain_layouts_match_the_reference(case):
    for layout, key in (("vertical", "row"), ("columns", "column"), ("horizontal", "pipeline")):
        plan = plan_split(case["sizes"], nodes=case["nodes"], layout=layout)
        assert {
            "max_comm": plan.cost,
            "objective_k1": cost_split(plan, memory_weight=1).cost,
            "max_memory": max(node.memory for node in plan.nodes),
            "total_rx": sum(node.rx for node in plan.nodes),
            "total_tx": sum(node.tx for node in plan.nodes),
            "weights_min_max": [f(node.weights for node in plan.nodes) for f in (min, max)],
            "sink_rx": plan.sink.rx,
        } == case[key]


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


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ([], "must list"),
        ([[[0, 1], [0]]], "differ in length"),
        ([[[0, 1]], [[0, 1]]], "each with 1 node numbers"),
        ([[[0, 0.5]]], "whole numbers"),
        ([[[0, -2]]], "whole numbers"),
        ([[["0"]]], "whole numbers"),
        ([5], "a row for each output"),
    ],
)
def test_a_malformed_assignment_is_refused(assignment, cause):
    with pytest.raises(InputError, match=cause):
        cost_split(assignment)
