"""How many examples each of some unequal devices should get."""

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats

Mask = NDArray[np.bool_]


def optimal_shares(
    computing: Floats, receiving: Floats, is_radio: Mask, is_wired: Mask, serving: float
) -> Floats:
    """Return the shares of the examples that minimise the time to distribute and compute.

    `computing` and `receiving` are each device's seconds if it had all the examples, and the whole
    band. Radios share the band, so their times add up. Wired devices receive side by side, through
    a link of the server's that would take `serving` seconds for all the examples.

    This linear programme needs no solver. Allow one second of computing and `ratio` seconds of
    distributing, and see how many examples the devices can take. That amount is piecewise linear in
    the ratio, so the time per example is lowest at one of the corners.
    """
    computing = np.maximum(computing, 1e-12 * max(receiving.max(), computing.max(), serving, 1e-99))
    need = receiving / computing  # the time to receive all that a device can compute
    radios = np.flatnonzero(is_radio)[np.argsort(receiving[is_radio], kind="stable")]
    before = np.zeros(len(need))  # the band goes to the best radios first
    before[radios[1:]] = np.cumsum(need[radios[:-1]])

    def taken(ratios: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            filled = np.where(need > 0, np.clip((ratios[:, None] - before) / need, 0, 1), 1)
        amounts: Floats = filled / computing
        return amounts

    ratios = np.unique(np.r_[0, before + need, serving * (is_wired / computing).sum()])
    slack = ratios - serving * taken(ratios) @ is_wired
    if (short := np.flatnonzero(slack[:-1] < 0)).size:  # where the server's link stops binding
        pair = slice(short[-1], short[-1] + 2)
        ratios = np.r_[ratios, np.interp(0, slack[pair], ratios[pair])]
    amounts = taken(ratios)
    served = serving * amounts @ is_wired
    throttle = np.divide(ratios, served, np.ones(len(ratios)), where=served > ratios)
    amounts[:, is_wired] *= throttle[:, None]
    totals = amounts.sum(axis=1)
    best = (totals / (ratios + 1)).argmax()
    shares: Floats = amounts[best] / totals[best]
    return shares
