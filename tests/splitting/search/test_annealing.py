import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.splitting.cases import plans, problem_of, random_plan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.annealing import anneal
from umbel.splitting.search.api import plan_split
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.incremental_cost import (
    WeightGraph,
)
from umbel.splitting.search.lower_bound import lower_bound
from umbel.splitting.search.tiling import tilings


def test_annealing_beats_tiling_on_a_pruned_network_and_is_reproducible():
    model = summarise(random_plan([64, 32, 10], 1, kept=0.1))
    first, second = (plan_split(model, nodes=16, steps=200_000) for _ in range(2))
    assert first.cost < 0.8 * plan_split(model, nodes=16, layout="tiling").cost
    assert all(map(np.array_equal, first.assignment, second.assignment))
    assert all(
        np.array_equal(a < 0, b < 0)
        for a, b in zip(first.assignment, model.assignment, strict=True)
    )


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
