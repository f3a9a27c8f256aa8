"""Matches examples to a graph: the order of their axes, and real numbers against int8 values."""

from typing import Any

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.graph_network import GraphNetwork

_NOTABLE_SHARE, _IMPLAUSIBLE_SHARE = 0.01, 0.1  # of inputs that are clamped
_OFFSETS = {"int8": 0, "uint8": 128}


def from_int8(steps: Ints, own_type: str) -> Ints:
    """Turn the nodes' int8 values into a model's own int8 or uint8 values."""
    return np.asarray(steps.astype(int) + _OFFSETS[own_type], own_type)


def check_axes(shape: tuple[int, ...], network: GraphNetwork, name: str) -> None:
    """Refuse examples that have the model's axes in another order, such as channels first."""
    rows, columns, channels = network.input_shape
    axes = (
        (channels, rows, columns) if network.is_input_channels_first else (rows, columns, channels)
    )
    wanted = [size for size in axes if size > 1]
    given = [size for size in shape if size > 1][-len(wanted) :]
    if given != wanted and sorted(given) == sorted(wanted):
        raise InputError(
            f"an example in {name} has the shape {tuple(given)}, and the model takes "
            f"{tuple(wanted)}; transpose the array"
        )


def real_inputs(
    table: Floats, dtype: Any, network: GraphNetwork, name: str
) -> tuple[Floats, str | None, list[str]]:
    """Return the real numbers that examples stand for, the type of any own values, and remarks.

    An array of int8 holds a quantised model's own values. So does one of uint8, if the model's file
    takes that. Anything else holds real numbers.
    """
    if (quantisation := network.input_quantisation) is None:
        return table, None, []
    if (own_type := str(dtype)) == "int8" or own_type == network.interface == "uint8":
        return quantisation.decode(table - _OFFSETS[own_type]), own_type, []
    low, high = quantisation.decode(np.array([-128.5, 127.5]))
    clamped, is_whole = np.mean((table < low) | (table > high)), bool((table % 1 == 0).all())
    outside = (
        f"{clamped:.0%} of the values in {name} lie outside the model's {low:.3g} to {high:.3g}"
    )
    own = "uint8" if network.interface == "uint8" else "int8"
    if is_whole and clamped > _IMPLAUSIBLE_SHARE:
        raise InputError(
            f"{outside}; scale them as in training or, if they are the model's own {own} values, "
            f"save them as {own} in a .npy file"
        )
    if clamped > _NOTABLE_SHARE:
        return table, None, [f"{outside}, and are clamped"]
    if is_whole and network.interface != "float":
        return table, None, [f"{name} is not {own}, so it is taken as real numbers and quantised"]
    return table, None, []
