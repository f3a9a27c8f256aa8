"""The paper's Algorithm 1: devices solve their subproblems, and the server adds up the updates."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import svds

from umbel.arrays import Floats
from umbel.cocoa.losses import LOSSES
from umbel.cocoa.multinomial import train_devices_multinomial
from umbel.cocoa.problem import CocoaProblem
from umbel.cocoa.server import CocoaServer, MomentumServer
from umbel.cocoa.solvers import Indices, SolverArrays, Subproblem, train_devices
from umbel.memory import check_memory
from umbel.profiling.machine import usable_cores

_MAX_GROUPS = 8  # updates are summed in fixed groups of devices, so threads change no result
_MIN_VALUES_PER_THREAD = 200_000
# How many vectors training holds at once, with a value per example and with one per feature.
_ROW_VECTORS, _SERVER_VECTORS = 4, 10


class CocoaState(NamedTuple):
    """The model after some rounds."""

    rounds: int
    weights: Floats
    """If the problem has several outputs, their weights follow each other."""
    objective: float
    gap: float
    """The duality gap: `objective` is at most this far above the optimum."""


def train(
    problem: CocoaProblem,
    devices: int,
    seed: int,
    gap: float,
    max_rounds: int,
    threads: int | None = None,
) -> Iterator[CocoaState]:
    """Yield the state after 0, 1, 2... rounds, until `gap` or `max_rounds` is reached."""
    config, size, outputs = problem.config, problem.size, problem.outputs
    width, vectors = problem.width * outputs, _SERVER_VECTORS + 2 * min(devices, _MAX_GROUPS)
    values = (_ROW_VECTORS + 2 * outputs) * size + vectors * width
    check_memory(8 * values, "training on these examples")
    rng = np.random.default_rng(seed)
    rows = rng.permutation(size)
    bounds = np.arange(devices + 1) * size // devices
    grouped_devices = np.array_split(range(devices), min(devices, _MAX_GROUPS))
    groups = [bounds[group[0] : group[-1] + 2] for group in grouped_devices]
    is_sdca = config.solver == "sdca"
    squared_norms = problem.squared_norms if is_sdca else _matrix_norms(problem, rows, bounds)
    examples = SolverArrays(
        problem.values, problem.starts, problem.labels, squared_norms, np.zeros(size * outputs)
    )
    gamma = float(config.gamma or 1 / devices)  # an int would make Numba compile again
    server = CocoaServer(width, config.regularization)
    if problem.has_momentum(devices):
        # With this weight, one pass over its examples is about enough for a device.
        proximal_weight = problem.smoothness * devices / size
        server = MomentumServer(width, config.regularization, proximal_weight, problem.smoothness)
    updates = np.empty((len(groups), width))
    solve = train_devices if outputs == 1 else train_devices_multinomial

    def train_group(group: int) -> tuple[float, float]:
        own_bounds, update = groups[group], updates[group]
        return solve(
            examples, problem.columns, subproblem, rows, own_bounds, server.weights, update
        )

    useful_threads = len(problem.values) * outputs * config.passes // _MIN_VALUES_PER_THREAD
    threads = max(1, min(threads or usable_cores(), len(groups), useful_threads))
    with ThreadPoolExecutor(threads) as pool:
        for number in range(max_rounds + 1):
            step_scale = gamma * devices / (server.convexity * size)
            shuffle_seed = int(rng.integers(2**63))
            subproblem = Subproblem(
                LOSSES[config.loss], is_sdca, config.passes, gamma, step_scale, shuffle_seed
            )
            sums = (pool.map if threads > 1 else map)(train_group, range(len(groups)))
            losses, gaps = (sum(terms) / size for terms in zip(*sums, strict=True))
            weights = server.weights
            penalty = config.regularization * float(weights @ weights) / 2
            state = CocoaState(number, weights, losses + penalty, gaps + server.gap())
            yield state
            if state.gap <= gap:
                return
            server.apply_update(updates.sum(axis=0) / size, state.gap)


def last_state(states: Iterable[CocoaState]) -> CocoaState:
    """Run a training to its end."""
    return deque(states, maxlen=1)[0]


def _matrix_norms(problem: CocoaProblem, rows: Indices, bounds: Indices) -> Floats:
    """Return, for each example, the squared spectral norm of its device's feature matrix."""
    norms = np.empty(problem.size)
    for shard in np.split(rows, bounds[1:-1]):
        norms[shard] = problem.squared_norms[shard].sum()  # exact for a single row or column
        if min(len(shard), problem.width) > 1 and norms[shard[0]]:
            (norm,) = svds(
                problem.features[shard], 1, return_singular_vectors=False, random_state=0
            )
            norms[shard] = norm**2
    return norms
