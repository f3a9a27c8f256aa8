"""A network as a graph of layers: convolutions, pooling, residual adds and dense layers.

Tensor 0 is the input, and layer n computes tensor n + 1. A tensor has rows, columns and channels,
and is stored in that order. A sequence has a row for each time step and one column, and a vector
has only channels.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from umbel.splitting.arrays import Floats, Ints

LayerKind = Literal[
    "convolution", "depthwise", "dense", "max_pool", "average_pool", "mean", "add", "multiply"
]
"""In int8, `average_pool` averages the cells of a window that lie inside the input, and keeps the
input's scale. `mean` adds up a window and rescales the sum."""
PAIRWISE_KINDS = ("add", "multiply")
Pair = tuple[int, int]


class TensorShape(NamedTuple):
    """The size of a tensor, for one example."""

    rows: int
    columns: int
    channels: int

    @property
    def size(self) -> int:
        """The number of values."""
        return self.rows * self.columns * self.channels


class Region(NamedTuple):
    """A part of a tensor: all columns of rows `top` to `bottom` and channels `first` to `end`.

    As in a slice, `bottom` and `end` are not included.
    """

    top: int
    bottom: int
    first: int
    end: int

    @classmethod
    def whole(cls, shape: TensorShape) -> "Region":
        """Return the region that covers a tensor."""
        return cls(0, shape.rows, 0, shape.channels)

    @property
    def area(self) -> int:
        """The number of values in each column."""
        return (self.bottom - self.top) * (self.end - self.first)

    @property
    def slices(self) -> tuple[Any, ...]:
        """The slices that select the region from an array of rows, columns and channels."""
        return ..., slice(self.top, self.bottom), slice(None), slice(self.first, self.end)

    def overlap(self, other: "Region") -> "Region | None":
        """Return the part that both regions cover, if any."""
        top, bottom = max(self.top, other.top), min(self.bottom, other.bottom)
        first, end = max(self.first, other.first), min(self.end, other.end)
        return Region(top, bottom, first, end) if top < bottom and first < end else None

    def hull(self, other: "Region") -> "Region":
        """Return the smallest region that covers both."""
        return Region(
            min(self.top, other.top),
            max(self.bottom, other.bottom),
            min(self.first, other.first),
            max(self.end, other.end),
        )


class SlidingWindow(NamedTuple):
    """The cells of its input that one output reads. Each pair is for rows and for columns."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair = (0, 0)
    """The padding above and to the left. The rest follows from the size of the output."""

    def span(self, axis: int) -> int:
        """Return the distance from the window's first cell to just past its last."""
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def reach(self, axis: int, start: int, stop: int) -> Pair:
        """Return the range of input cells, padding included, that outputs `start:stop` read."""
        stride, padding = self.stride[axis], self.padding[axis]
        return start * stride - padding, (stop - 1) * stride - padding + self.span(axis)


class Quantisation(NamedTuple):
    """An int8 value q stands for `scale x (q - zero_point)`."""

    scale: float
    zero_point: int

    def encode(self, values: Floats) -> Ints:
        """Round to the nearest int8 value as LiteRT does: in 32 bits, with halves away from 0."""
        with np.errstate(over="ignore"):
            steps = np.clip(values.astype(np.float32) / np.float32(self.scale), -256, 256)
        rounded = np.copysign(np.floor(np.abs(steps.astype(float)) + 0.5), steps)
        return np.asarray(np.clip(rounded + self.zero_point, -128, 127), np.int8)

    def decode(self, steps: Floats | Ints) -> Floats:
        """Return the values that int8 values stand for."""
        return np.asarray(self.scale * (steps.astype(float) - self.zero_point))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class FixedPoint:
    """How an int8 layer turns 32-bit sums into outputs: it multiplies by `multiplier / 2^shift`.

    A layer with weights has a multiplier for each channel, and `mean` and `multiply` have one.
    `add` has one for each input, and then one for their sum.
    """

    input_zero_points: tuple[int, ...]
    zero_point: int
    multipliers: Ints
    shifts: Ints
    rounds_twice: bool
    """Whether to round after a shift by 31 bits, and again after the rest, as gemmlowp does."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class GraphLayer:
    """One layer. A dense layer is a convolution whose window covers its input."""

    kind: LayerKind
    inputs: tuple[int, ...]
    shape: TensorShape
    """The shape of its output."""
    window: SlidingWindow = SlidingWindow()  # noqa: RUF009 (a tuple)
    weights: Any = None
    """A filter for each output channel: its rows, its columns and the input channels of a group."""
    bias: Any = None
    groups: int = 1
    """The channels form this many groups, each of which reads only its own group of the input."""
    low: float = -math.inf
    high: float = math.inf
    """The outputs are clamped to this range, which is how ReLU and ReLU6 are computed."""
    fixed_point: FixedPoint | None = None

    @property
    def filter_size(self) -> int:
        """The number of weights for each output channel."""
        return 0 if self.weights is None else math.prod(self.weights.shape[1:])

    @property
    def operations(self) -> int:
        """The multiply-accumulates for one output value. Pooling or adding a cell counts as one."""
        return self.filter_size or math.prod(self.window.size) * len(self.inputs)

    def reads(self, region: Region, source: TensorShape) -> Region | None:
        """Return the region of an input that a region of the output reads; None if only padding."""
        top, bottom = self.window.reach(0, region.top, region.bottom)
        first, end = region.first, region.end
        if self.weights is not None:
            depth, per_group = source.channels // self.groups, self.shape.channels // self.groups
            first, end = first // per_group * depth, ((end - 1) // per_group + 1) * depth
        return Region(top, bottom, first, end).overlap(Region.whole(source))
