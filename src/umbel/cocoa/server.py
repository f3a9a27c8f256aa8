"""The server's part of a round: it adds up the devices' updates, and makes the weights of them."""

import math

import numpy as np

from umbel.arrays import Floats

_BLOW_UP = 3.0
_PATIENCE = 4.0


class Server:
    """The weights are X alpha / (lambda N)."""

    def __init__(self, width: int, regularization: float) -> None:
        self.weights: Floats = np.zeros(width)
        self.convexity = regularization
        """That of the regulariser which the devices work against."""
        self._sum: Floats = np.zeros(width)

    def take(self, update: Floats, gap: float) -> None:
        """Add the change in X alpha / N. `gap` is that of the weights which the devices had."""
        self._sum = self._sum + update
        self.weights = self._sum / self.convexity

    def gap(self) -> float:
        """The regulariser's part of the duality gap."""
        return 0.0


class MomentumServer(Server):
    """Needs about the square root of the rounds on a badly conditioned problem.

    The devices work on an easier one, which has the added term tether / 2 |w - anchor|^2, and the
    anchor runs ahead of the weights (Catalyst; Lin, Mairal and Harchaoui, 2015). One round solves
    that problem only roughly, so the tether is doubled whenever the gap stops falling.
    """

    _last: Floats
    _mark: float
    _waited: int

    def __init__(self, width: int, regularization: float, tether: float) -> None:
        super().__init__(width, regularization)
        self._regularization = regularization
        self._best_gap, self._best = math.inf, self.weights
        self._restart(tether)

    def take(self, update: Floats, gap: float) -> None:
        """Add the change in X alpha / N, and move the anchor."""
        self._sum = self._sum + update
        if gap < self._best_gap:
            self._best_gap, self._best = gap, self.weights
        self._waited += 1
        if gap < self._mark / 2:
            self._mark, self._waited = gap, 0
        root = math.sqrt(self.convexity / self._regularization)
        if self._waited > _PATIENCE * root or gap > _BLOW_UP * self._mark * root:
            self._restart(2 * self._tether)
        else:
            solved = self._tethered_weights()
            self._anchor = solved + (root - 1) / (root + 1) * (solved - self._last)
            self._last, self.weights = solved, self._tethered_weights()

    def gap(self) -> float:
        """|lambda w - X alpha / N|^2 / (2 lambda)."""
        mismatch = self._regularization * self.weights - self._sum
        return float(mismatch @ mismatch) / (2 * self._regularization)

    def _restart(self, tether: float) -> None:
        self._tether, self.convexity = tether, self._regularization + tether
        self._anchor = self._last = self._best
        self.weights = self._tethered_weights()
        self._mark, self._waited = math.inf, 0

    def _tethered_weights(self) -> Floats:
        return np.divide(self._sum + self._tether * self._anchor, self.convexity)
