"""The layers that a `GraphBuilder` has collected, and the last steps that make them a network.

Each scaling, normalisation and activation is a layer of its own at first. Only once the whole graph
is known can it be fused into the layer before, which is right if nothing else reads that layer.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.fixed_point import to_int8
from umbel.splitting.models.graph import GraphLayer, Quantisation, TensorShape
from umbel.splitting.models.graph_network import GraphNetwork, Interface, check_graph, flat_order
from umbel.splitting.models.network import Head


class DraftLayer(NamedTuple):
    """A layer in floats, with the scale of each channel's weights if the file has them in int8."""

    layer: GraphLayer
    weight_scales: Floats | None


class DraftScaling(NamedTuple):
    """A factor and a shift for each value of a tensor, and then limits. It keeps the layout."""

    source: int
    factor: Floats
    shift: Floats
    limits: tuple[float, float]


@dataclass(slots=True)
class GraphDraft:
    """The layers so far. Tensors are numbered as in a `GraphNetwork`."""

    layers: list[DraftLayer | DraftScaling] = field(default_factory=list)
    quantisations: dict[int, Quantisation] = field(default_factory=dict)
    input_layout: Ints | None = None
    head: Head | None = None
    head_beta: float = 1.0
    head_quantisation: Quantisation | None = None

    def add_scaling(
        self, source: int, factor: Floats, shift: Floats, limits: tuple[float, float]
    ) -> int:
        """Add a `DraftScaling`, and return the number of its tensor."""
        self.layers.append(DraftScaling(source, factor, shift, limits))
        return len(self.layers)

    def layout(self, tensor: int) -> Ints | None:
        """Return the place of each row, column and channel; None if the input's is still open."""
        if tensor == 0:
            return self.input_layout
        if isinstance(draft := self.layers[tensor - 1], DraftScaling):
            return self.layout(draft.source)
        return flat_order(draft.layer.shape, is_channels_first=False)

    def quantisation(self, tensor: int) -> Quantisation | None:
        """Return the quantisation that a tensor has so far. Pooling keeps that of its input."""
        if tensor in self.quantisations or tensor == 0:
            return self.quantisations.get(tensor)
        draft = self.layers[tensor - 1]
        if isinstance(draft, DraftLayer) and draft.layer.kind in ("max_pool", "average_pool"):
            return self.quantisation(draft.layer.inputs[0])
        return None

    def finish(
        self, output: int, places: Ints, interface: Interface, rounds_like_litert: bool
    ) -> GraphNetwork:
        """Return the network whose outputs are these places of a tensor."""
        inputs, outputs = self.layout(0), self.layout(output)
        assert inputs is not None
        assert outputs is not None
        drafts, quantisations = self._fused(output)
        network = GraphNetwork(
            input_shape=TensorShape(*inputs.shape),
            layers=tuple(draft.layer for draft in drafts),
            head=self.head,
            head_beta=self.head_beta,
            head_quantisation=self.head_quantisation,
            is_input_channels_first=_is_channels_first(inputs),
            is_output_channels_first=_is_channels_first(np.argsort(places, axis=None)[outputs]),
            interface=interface,
        )
        check_graph(network)
        if quantisations or self.head_quantisation:
            scales = [draft.weight_scales for draft in drafts]
            return to_int8(network, quantisations, scales, rounds_like_litert=rounds_like_litert)
        network = replace(network, layers=tuple(map(_in_32_bits, network.layers)))
        check_graph(network)
        return network

    def _fused(self, output: int) -> tuple[list[DraftLayer], dict[int, Quantisation]]:
        """Return the layers that the output depends on, and the quantisation of their tensors."""
        readers = Counter([output])
        for tensor in range(output, 0, -1):
            if readers[tensor]:
                draft = self.layers[tensor - 1]
                readers.update(
                    draft.layer.inputs if isinstance(draft, DraftLayer) else [draft.source]
                )
        fused: list[DraftLayer] = []
        numbers = {0: 0}
        quantisations = {0: self.quantisations[0]} if 0 in self.quantisations else {}
        for tensor in (each for each in range(1, output + 1) if readers[each]):
            draft, merged = self.layers[tensor - 1], None
            if isinstance(draft, DraftScaling):
                source, draft = draft.source, self._as_layer(draft)
                if source and readers[source] == 1:
                    # Rounding to int8 between the two may be left out only if it changes nothing.
                    before = quantisations.get(numbers[source]) or self.quantisation(source)
                    is_same = before == self.quantisations.get(tensor) and _only_clamps(draft.layer)
                    if before is None or is_same:
                        merged = _merge(fused[numbers[source] - 1], draft.layer)
            if merged:
                numbers[tensor] = numbers[draft.layer.inputs[0]]
                fused[numbers[tensor] - 1] = merged
            else:
                inputs = tuple(numbers[each] for each in draft.layer.inputs)
                fused.append(draft._replace(layer=replace(draft.layer, inputs=inputs)))
                numbers[tensor] = len(fused)
            if tensor in self.quantisations:
                quantisations[numbers[tensor]] = self.quantisations[tensor]
        return fused, quantisations

    def _as_layer(self, scaling: DraftScaling) -> DraftLayer:
        """Write a scaling as a depthwise convolution with a window of one cell."""
        layout = self.layout(scaling.source)
        assert layout is not None
        factor, shift = scaling.factor[layout].astype(float), scaling.shift[layout].astype(float)
        if (factor != factor[0, 0]).any() or (shift != shift[0, 0]).any():
            raise InputError("it scales or shifts by a constant that varies within a channel")
        layer = GraphLayer(
            kind="depthwise",
            inputs=(scaling.source,),
            shape=TensorShape(*layout.shape),
            weights=factor[0, 0].reshape(-1, 1, 1, 1),
            bias=shift[0, 0],
            groups=layout.shape[2],
            low=scaling.limits[0],
            high=scaling.limits[1],
        )
        return DraftLayer(layer, factor[0, 0] if _only_clamps(layer) else None)


def _only_clamps(scaling: GraphLayer) -> bool:
    return bool((scaling.weights == 1).all() and not scaling.bias.any())


def _merge(before: DraftLayer, scaling: GraphLayer) -> DraftLayer | None:
    """Return one layer that does the work of a layer and a scaling after it, if there is one."""
    layer, scales = before
    if _only_clamps(scaling):
        low, high = np.clip([layer.low, layer.high], scaling.low, scaling.high).tolist()
        return DraftLayer(replace(layer, low=low, high=high), scales)
    if layer.weights is None or (layer.low, layer.high) != (-math.inf, math.inf):
        return None
    factor = scaling.weights.ravel()
    layer = replace(
        layer,
        weights=layer.weights * scaling.weights,
        bias=layer.bias * factor + scaling.bias,
        low=scaling.low,
        high=scaling.high,
    )
    return DraftLayer(layer, None if scales is None else scales * np.abs(factor))


@np.errstate(over="ignore")
def _in_32_bits(layer: GraphLayer) -> GraphLayer:
    if layer.weights is None:
        return layer
    return replace(layer, weights=layer.weights.astype("f4"), bias=layer.bias.astype("f4"))


def _is_channels_first(layout: Ints) -> bool:
    for is_channels_first in (False, True):
        if np.array_equal(layout, flat_order(TensorShape(*layout.shape), is_channels_first)):
            return is_channels_first
    raise InputError("its input or its output has its channels neither first nor last")
