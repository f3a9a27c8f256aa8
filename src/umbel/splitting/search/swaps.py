"""The paper's local search (Section V-B): the best swap of two weights, and a kick when stuck."""

from collections.abc import Iterator

import numpy as np

from umbel.jit import compiled
from umbel.splitting.routes import Placement
from umbel.splitting.search.baselines import equal_runs, fill
from umbel.splitting.search.kernels import below, reseed
from umbel.splitting.search.ledger import Graph, Ledger, Rules, appraise, move, to_placement
from umbel.splitting.search.problem import Budget, Problem

_KICK_SWAPS = 3
_MAX_PAIRS = 50_000  # a larger neighbourhood is sampled, or one step would never end


def swap_search(problem: Problem, budget: Budget, seed: int) -> Placement:
    """The best placement that the search visits."""
    best = None
    for cost, ledger in visits(problem, budget, seed):
        if best is None or cost < best[0]:
            best = cost, to_placement(problem, ledger.holder, ledger.owner)
    assert best
    return best[1]


def visits(problem: Problem, budget: Budget, seed: int) -> Iterator[tuple[float, Ledger]]:
    """A random even start, and the state after each step. It is one ledger, which changes."""
    holders = np.random.default_rng(seed).permutation(equal_runs(problem.weights, problem.nodes))
    graph, rules = Graph.of(problem), Rules.of(problem)
    ledger = Ledger.of(graph, problem.place(fill(problem.masks, holders)))
    pairs = problem.weights * (problem.weights - 1) // 2
    yield appraise(ledger.totals, rules, 0.0)[1], ledger
    reseed(seed)
    while pairs and budget.spent < 1:
        yield _step(graph, ledger, rules, pairs > _MAX_PAIRS), ledger
        budget.take(min(pairs, _MAX_PAIRS))


@compiled
def _step(graph: Graph, ledger: Ledger, rules: Rules, is_sampled: bool) -> float:
    count = len(ledger.holder)
    least, best = appraise(ledger.totals, rules, 0.0)[1], (0, 0)
    for pair in range(_MAX_PAIRS if is_sampled else count * count):
        first, second = (below(count), below(count)) if is_sampled else divmod(pair, count)
        if (is_sampled or first < second) and ledger.holder[first] != ledger.holder[second]:
            _swap(graph, ledger, first, second)
            cost = appraise(ledger.totals, rules, 0.0)[1]
            _swap(graph, ledger, first, second)
            if cost < least:
                least, best = cost, (first, second)
    if best != (0, 0):
        _swap(graph, ledger, best[0], best[1])
    else:
        for _ in range(_KICK_SWAPS):
            _swap(graph, ledger, below(count), below(count))
    return appraise(ledger.totals, rules, 0.0)[1]


@compiled
def _swap(graph: Graph, ledger: Ledger, first: int, second: int) -> None:
    here, there = ledger.holder[first], ledger.holder[second]
    if here != there and not (graph.is_pinned[first] or graph.is_pinned[second]):
        move(graph, ledger, first, there, True)
        move(graph, ledger, second, here, True)
