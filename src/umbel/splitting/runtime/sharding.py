"""Cuts a plan into one configuration for each mote, and joins the motes' weights up again.

A mote gets only its own weights, and the neurons that it must send and receive. In a dense network
it is not told who its peers are: it finds them by service discovery.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from umbel.splitting.arrays import Bools, Ints
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.kernels import shard_of
from umbel.splitting.models.losses import gives_logits
from umbel.splitting.models.network import DenseLayer, DenseNetwork
from umbel.splitting.packets import network_tag
from umbel.splitting.plan.graph_costs import GraphSizes, all_stages
from umbel.splitting.plan.placement import NeuronLevel, RadioExchange
from umbel.splitting.plan.plan import AnyPlan, GraphPlan, NetworkPlan
from umbel.splitting.runtime.mote_config import (
    AnyMoteConfig,
    DenseMoteConfig,
    GraphMoteConfig,
    LayerShard,
    StageRole,
    StageShard,
)


def configure_motes(plan: AnyPlan, examples: ExampleSet) -> Sequence[AnyMoteConfig]:
    """Return the configuration of each node, and then that of the sink."""
    if isinstance(plan, GraphPlan):
        return list(_graph_configs(plan, examples))
    return _dense_configs(plan, examples)


def _graph_configs(plan: GraphPlan, examples: ExampleSet) -> Iterator[GraphMoteConfig]:
    network, inputs = plan.network, plan.network.to_tensors(examples.inputs)
    sizes = GraphSizes("int8" if network.is_int8 else "float", plan.packet_bytes)
    stages = all_stages(network, plan.placement, sizes)
    for node in range(len(plan.nodes) + 1):
        shards = tuple(
            StageShard(
                shape=stage.shape,
                made=(made := stage.made.get(node)),
                shard=shard_of(layer, made) if layer and made else None,
                outgoing=[each for each in stage.transfers if each.sender == node],
                incoming=[each for each in stage.transfers if node in each.receivers],
            )
            for stage, layer in zip(stages, (None, *network.layers), strict=True)
        )
        yield GraphMoteConfig(
            number=node,
            sink=len(plan.nodes),
            tag=network_tag(b"motes", repr(plan.placement.cuts).encode()),
            packet_bytes=plan.packet_bytes,
            stages=shards,
            dtype="i1" if network.is_int8 else "<f4",
            readings=inputs[shards[0].made.slices] if shards[0].made else None,
        )


def _dense_configs(plan: NetworkPlan, examples: ExampleSet) -> list[DenseMoteConfig]:
    placement, levels = plan.placement, plan.placement.levels
    exchanges = [stage for level in levels for stage in (level.sums, level.values)]
    exchanges += [stage for level in levels[1:] for stage in _backward(level)]
    expected = [exchange.expected for exchange in exchanges]
    tag = network_tag(b"motes", *(layer.tobytes() for layer in placement.assignment))
    return [
        DenseMoteConfig(
            number=node,
            sink=placement.nodes,
            tag=tag,
            packet_bytes=plan.packet_bytes,
            roles=tuple(
                StageRole(np.flatnonzero(exchange.sends[node]), counts[node])
                for exchange, counts in zip(exchanges, expected, strict=True)
            ),
            shards=tuple(
                _shard(node, layer, placement.assignment[depth], levels[depth], levels[depth + 1])
                for depth, layer in enumerate(plan.network.layers)
            ),
            senses=levels[0].makes[node],
            readings=examples.inputs[:, levels[0].makes[node]],
            targets=examples.targets if node == placement.nodes else None,
            are_logits=gives_logits(plan.network, examples.has_classes),
        )
        for node in range(placement.nodes + 1)
    ]


def reassemble(network: DenseNetwork, shards: Sequence[Sequence[LayerShard]]) -> DenseNetwork:
    """Rebuild the whole network from each mote's shard of each layer."""
    layers = []
    for layer, parts in zip(network.layers, zip(*shards, strict=True), strict=True):
        weights, bias = np.zeros_like(layer.weights), layer.bias.copy()
        for part in parts:
            weights[np.ix_(part.rows, part.columns)] += part.weights
            bias[part.keeps_bias] = part.bias[part.keeps_bias]
        layers.append(replace(layer, weights=weights, bias=bias))
    return replace(network, layers=tuple(layers))


def _shard(
    node: int, layer: DenseLayer, holders: Ints, below: NeuronLevel, level: NeuronLevel
) -> LayerShard:
    rows, columns = np.flatnonzero(level.makes[node]), np.flatnonzero(below.reads[node])
    holds, keeps_bias = holders[np.ix_(rows, columns)] == node, _keeps_bias(level)[node]
    return LayerShard(
        rows=rows,
        columns=columns,
        holds=holds,
        weights=layer.weights[np.ix_(rows, columns)].astype(float) * holds,
        keeps_bias=keeps_bias,
        bias=layer.bias.astype(float) * keeps_bias,
        adds=level.adds[node],
        activation=layer.activation,
    )


def _keeps_bias(level: NeuronLevel) -> Bools:
    """Return which nodes hold each neuron's bias: the first node that makes the neuron.

    If pruning has left a neuron with no maker, each of its readers holds a copy.
    """
    first = level.makes & (level.makes.cumsum(axis=0) == 1)
    return np.where(level.makes.any(axis=0), first, level.adds)


def _backward(level: NeuronLevel) -> tuple[RadioExchange, RadioExchange]:
    """Return a level's two stages of the backward pass, which reverse those of the forward pass."""
    learns = level.makes | _keeps_bias(level)
    return RadioExchange.between(level.adds, learns), RadioExchange.between(level.reads, level.owns)
