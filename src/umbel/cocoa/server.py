"""The server's part of a CoCoA round: it adds up the devices' updates and computes the weights."""

import math

import numpy as np

from umbel.arrays import Floats

_DIVERGENCE_FACTOR = 3.0
_STALL_FACTOR = 4.0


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
    the anchor is extrapolated ahead of the weights (Catalyst; Lin, Mairal and Harchaoui, 2015). One
    round solves that problem only roughly, so the proximal weight is doubled whenever the gap stops
    falling.
    """

    _last: Floats
    _gap_at_last_halving: float
    _rounds_since_halving: int

    def __init__(self, width: int, regularization: float, proximal_weight: float) -> None:
        super().__init__(width, regularization)
        self._regularization = regularization
        self._best_gap, self._best = math.inf, self.weights
        self._restart(proximal_weight)

    def apply_update(self, update: Floats, gap: float) -> None:
        """Add the change in X alpha / N, and move the anchor."""
        self._sum = self._sum + update
        if gap < self._best_gap:
            self._best_gap, self._best = gap, self.weights
        self._rounds_since_halving += 1
        if gap < self._gap_at_last_halving / 2:
            self._gap_at_last_halving, self._rounds_since_halving = gap, 0
        root = math.sqrt(self.convexity / self._regularization)
        is_stalled = self._rounds_since_halving > _STALL_FACTOR * root
        if is_stalled or gap > _DIVERGENCE_FACTOR * self._gap_at_last_halving * root:
            self._restart(2 * self._proximal_weight)
        else:
            solved = self._proximal_solution()
            self._anchor = solved + (root - 1) / (root + 1) * (solved - self._last)
            self._last, self.weights = solved, self._proximal_solution()

    def gap(self) -> float:
        """Return the regulariser's term of the gap: |lambda w - X alpha / N|^2 / (2 lambda)."""
        mismatch = self._regularization * self.weights - self._sum
        return float(mismatch @ mismatch) / (2 * self._regularization)

    def _restart(self, proximal_weight: float) -> None:
        self._proximal_weight = proximal_weight
        self.convexity = self._regularization + proximal_weight
        self._anchor = self._last = self._best
        self.weights = self._proximal_solution()
        self._gap_at_last_halving, self._rounds_since_halving = math.inf, 0

    def _proximal_solution(self) -> Floats:
        return np.divide(self._sum + self._proximal_weight * self._anchor, self.convexity)
