"""The server's part of a CoCoA round: it adds up the devices' updates and computes the weights."""

import math

import numpy as np

from umbel.arrays import Floats

# The devices lag if their gap is so many times the weights' progress, and the server's own gap.
_LAG_OVER_PROGRESS, _LAG_OVER_SERVER = 30.0, 10.0
_DIVERGENCE_FACTOR = 3.0
_HALF_MOMENTUM_ROUNDS = 5


class CocoaServer:
    """The paper's server, whose weights are X alpha / (lambda N)."""

    def __init__(self, width: int, regularization: float) -> None:
        self.weights: Floats = np.zeros(width)
        self.convexity = regularization
        """The strong convexity of the regulariser in the devices' subproblems."""
        self._sum: Floats = np.zeros(width)

    def apply_update(self, update: Floats, gap: float) -> None:
        """Add the change in X alpha / N. `gap` is the duality gap before this update."""
        self._sum = self._sum + update
        self.weights = self._sum / self.convexity

    def gap(self) -> float:
        """Return the regulariser's term of the duality gap."""
        return 0.0


class MomentumServer(CocoaServer):
    """A server that needs about the square root of the rounds on a badly conditioned problem.

    The devices solve an easier problem, with the added term proximal_weight / 2 |w - anchor|^2, and
    the anchor is extrapolated ahead of its solution (Catalyst; Lin, Mairal and Harchaoui, 2015).

    The momentum that suits the regularisation is far too high for most data. The gap would then
    swing, and training would end at whichever swing happened to dip below the target. So momentum
    builds up from zero, and restarts whenever the weights overshoot (O'Donoghue and Candes, 2015).

    The proximal weight rises if the gap diverges, or if the devices lag behind the server, as ADMM
    balances its two residuals. It never falls, since that could go round in a cycle.

    Args:
        width: The number of weights.
        regularization: Lambda.
        proximal_weight: The one to start with.
        max_proximal_weight: The largest that can be of use.
    """

    def __init__(
        self, width: int, regularization: float, proximal_weight: float, max_proximal_weight: float
    ) -> None:
        super().__init__(width, regularization)
        self._regularization = regularization
        self._proximal_weight, self._max_proximal_weight = proximal_weight, max_proximal_weight
        self.convexity = regularization + proximal_weight
        self._anchor = self._solution = self.weights
        self._rounds_since_restart = 0
        self._best_gap = math.inf

    def apply_update(self, update: Floats, gap: float) -> None:
        """Add the change in X alpha / N, and move the anchor."""
        is_first, servers_gap = not self._sum.any(), self.gap()
        self._sum = self._sum + update
        previous, self._solution = self._solution, self._proximal_solution()
        step, descent = self._solution - previous, self._solution - self._anchor
        self._rounds_since_restart = 0 if step @ descent < 0 else self._rounds_since_restart + 1
        if not is_first:  # the gap of all-zero weights says nothing, and often leaps at once
            self._adapt(gap, servers_gap, self._proximal_weight * float(descent @ descent) / 2)
        self._anchor = self._solution + self._momentum() * step
        self.weights = self._proximal_solution()

    def gap(self) -> float:
        """Return the regulariser's term of the gap: |lambda w - X alpha / N|^2 / (2 lambda)."""
        mismatch = self._regularization * self.weights - self._sum
        return float(mismatch @ mismatch) / (2 * self._regularization)

    def _momentum(self) -> float:
        """Return Nesterov's rising factor, up to the one that the regularisation allows."""
        rounds, root = self._rounds_since_restart, math.sqrt(self.convexity / self._regularization)
        return min(rounds / (rounds + _HALF_MOMENTUM_ROUNDS), (root - 1) / (root + 1))

    def _adapt(self, gap: float, servers_gap: float, progress: float) -> None:
        """Make the devices' problem easier, by at most a factor of 2, if the gap calls for it."""
        self._best_gap, devices_gap = min(self._best_gap, gap), gap - servers_gap
        tolerated = _LAG_OVER_PROGRESS * progress
        if gap > _DIVERGENCE_FACTOR * self._best_gap:
            self._rounds_since_restart, self._best_gap = 0, gap
            self._raise_proximal_weight(2)
        elif devices_gap > max(tolerated, _LAG_OVER_SERVER * servers_gap):
            self._raise_proximal_weight(devices_gap / max(tolerated, devices_gap / 2))

    def _raise_proximal_weight(self, factor: float) -> None:
        self._proximal_weight = min(factor * self._proximal_weight, self._max_proximal_weight)
        self.convexity = self._regularization + self._proximal_weight

    def _proximal_solution(self) -> Floats:
        return np.divide(self._sum + self._proximal_weight * self._anchor, self.convexity)
