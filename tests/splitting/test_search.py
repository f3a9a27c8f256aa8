import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.splitting.cases import REFERENCE, plans, problem_of, random_plan
from umbel.errors import InputError
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.annealing import anneal
from umbel.splitting.search.api import cost_split, plan_split, split_tradeoff
from umbel.splitting.search.baselines import to_assignment
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.cp_sat import solve
from umbel.splitting.search.incremental_cost import (
    IncrementalCost,
    SearchLimits,
    WeightGraph,
    move_weight,
    score_totals,
    to_placement,
)
from umbel.splitting.search.lower_bound import lower_bound
from umbel.splitting.search.tiling import tilings

QUICK = 20_000


@pytest.mark.parametrize("case", REFERENCE["optima"], ids="N{0[N]}-k{0[k]}".format)
def test_every_known_optimum_is_reached(case):
    sizes, nodes = [case["N"]] * (case["L"] + 1), case["P"]
    plan = plan_split(sizes, nodes=nodes, memory_weight=case["k"], imbalance=0, steps=400_000)
    assert plan.lower_bound <= plan.cost == case["value"]
    held = [node.weights for node in plan.nodes]
    assert max(held) - min(held) <= 1


@pytest.mark.parametrize("case", REFERENCE["dense"], ids=lambda c: f"{c['sizes'][0]}-{c['nodes']}")
def test_the_default_reaches_the_annealed_column(case):
    plan = plan_split(case["sizes"], nodes=case["nodes"], steps=QUICK)
    assert case["lower_bound_3pct"] <= plan.lower_bound <= plan.cost
    assert plan.cost <= case["best_found_3pct"]["max_comm"] <= case["best_tiling"]["max_comm"]
    assert max(node.weights for node in plan.nodes) <= case["cap_3pct"]


def test_annealing_beats_tiling_on_a_pruned_network_and_repeats():
    model = summarise(random_plan([64, 32, 10], 1, kept=0.1))
    first, second = (plan_split(model, nodes=16, steps=200_000) for _ in range(2))
    assert first.cost < 0.8 * plan_split(model, nodes=16, layout="tiling").cost
    assert all(map(np.array_equal, first.assignment, second.assignment))
    assert all(
        np.array_equal(a < 0, b < 0)
        for a, b in zip(first.assignment, model.assignment, strict=True)
    )


def test_the_swap_search_keeps_even_shares_and_improves_on_its_start():
    start, end = (plan_split([5, 5, 5], nodes=4, layout="swap", steps=n) for n in (1, 1_000_000))
    assert sorted(node.weights for node in end.nodes) == [12, 12, 13, 13]
    assert 8 <= end.cost <= 12 < start.cost


def test_the_solver_proves_what_counting_cannot():
    pruned = summarise(random_plan([4, 4, 3], 3, kept=0.7))
    plan = plan_split(pruned, nodes=3, steps=2_000_000)
    assert plan_split(pruned, nodes=3, layout="tiling").lower_bound < plan.lower_bound == plan.cost


@given(plans(), st.sampled_from([0, 0.5]), st.integers(0, 99))
def test_the_running_totals_follow_any_moves(plan, memory_weight, seed):
    byte_costs = problem_of(plan).byte_costs
    limits = {"flash": byte_costs.fixed_flash + 100, "ram": byte_costs.fixed_ram + 30}
    problem = problem_of(plan, memory_weight=memory_weight, imbalance=0, **limits)
    assume(problem.weights)
    graph, rng = WeightGraph.of(problem), np.random.default_rng(seed)
    state = IncrementalCost.of(graph, plan.placement)
    for _ in range(20):
        weight, to = int(rng.integers(problem.weights)), int(rng.integers(problem.nodes))
        if state.holder[weight] != to:
            move_weight(graph, state, weight, to, True)
    exact = problem.score(to_placement(problem, state.holder, state.owner))
    assert score_totals(state.totals, SearchLimits.of(problem), 0.0)[:2] == pytest.approx(exact)


@given(plans(), st.sampled_from([0, 0.03, 0.5]))
def test_tilings_are_even_and_annealing_never_loses_to_them(plan, imbalance):
    problem = problem_of(plan, imbalance=imbalance)
    assume(problem.weights)
    starts = tilings(problem)
    assert not any(problem.score(start).excess for start in starts)
    budget = SearchBudget(steps=2000)
    end = anneal(
        problem,
        WeightGraph.of(problem),
        starts[0],
        temperature=0.5,
        target_cost=0,
        budget=budget,
        seed=1,
    )
    assert (0, lower_bound(problem)) <= problem.score(end) <= problem.score(starts[0])


@settings(max_examples=40)
@given(
    plans(widest=2, most_layers=2, max_nodes=2), st.sampled_from([0, 0.5]), st.sampled_from([0, 9])
)
def test_the_solver_and_the_bound_agree_with_trying_everything(plan, memory_weight, imbalance):
    problem = problem_of(plan, memory_weight=memory_weight, imbalance=imbalance)
    neurons = sum(plan.network.sizes[1:]) * problem.has_owners
    assume(problem.weights and problem.weights + neurons <= 9)
    scores = []
    for choice in itertools.product(range(problem.nodes), repeat=problem.weights + neurons):
        holders, owners = np.split(np.array(choice), [problem.weights])
        cuts = np.cumsum(plan.network.sizes[1:-1], dtype=int)
        placement = WeightPlacement(
            nodes=problem.nodes,
            assignment=tuple(to_assignment(problem.masks, holders)),
            sensors=problem.sensors,
            owners=tuple(np.split(owners, cuts)) if neurons else None,
        )
        scores.append(problem.score(placement))
    placement, bound = solve(problem, math.inf, SearchBudget())
    assert problem.score(placement) == min(scores) == (0, bound)
    assert lower_bound(problem) <= bound


@settings(max_examples=30)
@given(plans(widest=3, most_layers=4, max_nodes=3), st.sampled_from([0.03, 0.5]))
def test_the_bound_never_passes_the_optimum_of_a_deep_network(plan, imbalance):
    problem = problem_of(plan, imbalance=imbalance)
    assume(problem.weights)
    assert solve(problem, lower_bound(problem), SearchBudget())[0] is None


def test_the_bound_proves_a_pipeline_optimal():
    plan = plan_split([2, 25, 25, 25, 2], nodes=2, steps=QUICK)
    assert plan.cost == plan.lower_bound == 27


def test_an_owner_pays_when_many_nodes_share_a_neuron():
    direct, owner = (
        plan_split([784, 128, 64, 10], nodes=64, protocol=protocol, steps=QUICK)
        for protocol in ("direct", "owner")
    )
    assert owner.cost <= 161 < direct.cost
    assert owner.sink.rx == 10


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
    plan = plan_split([64, 32, 10], fleet="motes", nodes=4, steps=QUICK)
    assert max(node.weights for node in plan.nodes) <= 609


def test_private_inputs_never_go_on_the_air():
    plan = plan_split([16, 8, 4], nodes=5, sensors="2x2", private_inputs=True, steps=QUICK)
    quadrants = np.kron([[0, 1], [2, 3]], np.ones((2, 2))).ravel()
    assert (plan.assignment[0] == quadrants).all()
    assert plan.sink.tx == 0


def test_the_fewest_nodes_fit_and_one_less_does_not():
    limits = {"flash": "32KiB", "ram": "1KiB", "precision": "int8", "steps": QUICK}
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
        [64, 32, 10], fleet="fleet.toml", fewest=True, sensors={"small-1": "0-3"}, steps=QUICK
    )
    assert [node.name for node in plan.nodes] == ["small-1", "large"]


def test_when_nothing_fits_it_says_by_how_much():
    needed = plan_split([64, 32, 10], nodes=1).nodes[0].flash_bytes
    with pytest.raises(InputError, match=f"needs {needed:,} B of flash .* 7 B too little"):
        plan_split([64, 32, 10], nodes=1, flash=needed - 7)
    with pytest.raises(InputError, match=r"fit on 16 nodes: .* B of RAM .* B in all"):
        plan_split([64, 32, 10], fleet="motes", fewest=True, ram=250, steps=QUICK)
    assert plan_split([64, 32, 10], nodes=1, flash=needed).nodes[0].flash_limit_bytes == needed


def test_a_shortfall_is_that_of_an_even_plan_and_not_of_one_overfull_node():
    even = max(node.ram_bytes for node in plan_split([64, 32, 10], nodes=16, layout="tiling").nodes)
    with pytest.raises(InputError, match="B of RAM") as error:
        plan_split([64, 32, 10], nodes=16, ram=250, steps=QUICK)
    assert 250 < int(re.search(r"needs (\d+) B", str(error.value))[1]) <= even


def test_more_nodes_than_weights_leave_some_idle():
    plan = plan_split([2, 2], nodes=6, imbalance=0, steps=QUICK)
    assert sorted(node.weights for node in plan.nodes) == [0, 0, 1, 1, 1, 1]
    assert cost_split(plan).cost == plan.cost == 2


def test_the_tradeoff_has_less_memory_for_each_node_added():
    points = split_tradeoff([16, 8, 4], nodes=[1, 2, 4], seconds=0.3)
    best = [point for point in points if point.layout == "best"]
    assert [point.nodes for point in best] == [1, 2, 4]
    assert best[0].memory == 16 * 8 + 8 * 4 + 28 > best[1].memory > best[2].memory
    assert {point.layout for point in points} == {"best", "horizontal", "vertical", "columns"}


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


def test_the_fewest_nodes_go_by_ram_as_well_as_by_flash():
    Path("fleet.toml").write_text(
        'device = [{name = "logger", flash = "256KB", ram = 200}, '
        '{name = "mica", flash = "128KB", ram = "4KB"}]'
    )
    plan = plan_split([64, 32, 10], fleet="fleet.toml", fewest=True, steps=QUICK)
    assert [node.name for node in plan.nodes] == ["mica"]


def test_a_baseline_needs_no_more_nodes_for_being_uneven():
    settings = {"flash": "128KB", "sensors": 4, "layout": "centralised", "steps": 100}
    assert len(plan_split([16, 8, 4], fewest=True, **settings).nodes) == 4
