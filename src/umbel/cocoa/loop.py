"""Algorithm 1: the devices solve their subproblems, and the server joins their updates."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import svds

from umbel.arrays import Floats
from umbel.cocoa.losses import LOSSES
from umbel.cocoa.problem import Problem
from umbel.cocoa.server import MomentumServer, Server
from umbel.cocoa.solvers import Examples, Indices, Task, train_devices
from umbel.memory import check_memory
from umbel.profiling.machine import usable_cores

_TEAMS = 8  # devices are summed in fixed teams, so that no result depends on the threads
_VALUES_FOR_A_THREAD = 200_000
_ROW_VECTORS, _SERVER_VECTORS = 6, 10  # held at once: a value for each example, or for each feature


class State(NamedTuple):
    """The model after some rounds."""

    rounds: int
    weights: Floats
    objective: float
    gap: float
    """The duality gap: `objective` is at most this far above the least there is."""


def train(
    problem: Problem,
    devices: int,
    seed: int,
    gap: float,
    max_rounds: int,
    threads: int | None = None,
) -> Iterator[State]:
    """Yield the state after 0, 1, 2... rounds, until the gap or the last round is reached."""
    method, size = problem.method, problem.size
    vectors = _SERVER_VECTORS + 2 * min(devices, _TEAMS)
    check_memory(8 * (_ROW_VECTORS * size + vectors * problem.width), "training on these examples")
    rng = np.random.default_rng(seed)
    rows = rng.permutation(size)
    bounds = np.arange(devices + 1) * size // devices
    teams = [bounds[t[0] : t[-1] + 2] for t in np.array_split(range(devices), min(devices, _TEAMS))]
    is_sdca = method.solver == "sdca"
    steepness = problem.squared_norms if is_sdca else _matrix_norms(problem, rows, bounds)
    examples = Examples(problem.values, problem.starts, problem.labels, steepness, np.zeros(size))
    gamma = method.gamma or 1 / devices
    server = Server(problem.width, method.regularization)
    if problem.has_momentum:
        tether = method.regularization * problem.stiffness * devices
        server = MomentumServer(problem.width, method.regularization, tether)
    updates = np.empty((len(teams), problem.width))

    def train_team(team: int) -> tuple[float, float]:
        return train_devices(
            examples, problem.columns, task, rows, teams[team], server.weights, updates[team]
        )

    useful = len(problem.values) * method.passes // _VALUES_FOR_A_THREAD
    threads = max(1, min(threads or usable_cores(), len(teams), useful))
    with ThreadPoolExecutor(threads) as pool:
        for number in range(max_rounds + 1):
            reach, order = gamma * devices / (server.convexity * size), int(rng.integers(2**63))
            task = Task(LOSSES[method.loss], is_sdca, method.passes, gamma, reach, order)
            sums = (pool.map if threads > 1 else map)(train_team, range(len(teams)))
            losses, gaps = (sum(figures) / size for figures in zip(*sums, strict=True))
            weights = server.weights
            penalty = method.regularization * float(weights @ weights) / 2
            state = State(number, weights, losses + penalty, gaps + server.gap())
            yield state
            if state.gap <= gap:
                return
            server.take(updates.sum(axis=0) / size, state.gap)


def _matrix_norms(problem: Problem, rows: Indices, bounds: Indices) -> Floats:
    """For each example, the squared spectral norm of its device's matrix."""
    norms = np.empty(problem.size)
    for own in np.split(rows, bounds[1:-1]):
        norms[own] = problem.squared_norms[own].sum()  # exact for a single row or column
        if min(len(own), problem.width) > 1 and norms[own[0]]:
            (norm,) = svds(problem.features[own], 1, return_singular_vectors=False, random_state=0)
            norms[own] = norm**2
    return norms
