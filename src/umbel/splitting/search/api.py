"""The public functions that plan a split. Heavy libraries are imported late."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from umbel.errors import InputError
from umbel.extras import require
from umbel.files import File
from umbel.splitting import options
from umbel.splitting.options import Sensors
from umbel.splitting.packets import MAX_NODES, MICA2_PACKET_BYTES
from umbel.splitting.plan.results import SplitPlan
from umbel.splitting.search.results import SplitFigures, TradeoffPoint
from umbel.units import parse_choice, parse_seconds, whole_number


def plan_split(
    model: Any,
    *,
    input_shape: Sequence[int] | None = None,
    nodes: int | None = None,
    fleet: File | None = None,
    flash: int | str | None = None,
    ram: int | str | None = None,
    fewest: bool = False,
    sensors: Sensors | None = None,
    private_inputs: bool = False,
    layout: str = "best",
    objective: str | None = None,
    protocol: str = "direct",
    memory_weight: float = 0,
    imbalance: float | str | None = None,
    precision: str | None = None,
    packet_size: int | str = MICA2_PACKET_BYTES,
    seconds: float | str = 10,
    steps: int | None = None,
    seed: int = 0,
) -> SplitPlan:
    """Decide which node holds each weight of a network, and computes each value.

    Args:
        model: A TFLite or ONNX file, a torch module, a scikit-learn MLP or pipeline, a plan or its
            file, or a list of layer sizes, which get random weights.
        input_shape: For a torch module with convolutions: the shape of one example, such as
            `(3, 32, 32)`.
        nodes: The number of nodes. By default, all those of the fleet.
        fleet: A fleet file or a preset, for each node's flash, RAM, speed and radio.
        flash: Every node's flash, in place of the fleet's.
        ram: Every node's RAM, in place of the fleet's.
        fewest: Use as few of the nodes as will hold the network.
        sensors: Who senses which inputs: a count, for equal runs on the first nodes; patches of a
            square image, such as "2x2"; or the inputs of each node, such as `{0: range(16)}`.
        private_inputs: Keep each sensed input on its node, with all its weights.
        layout: "best", "centralised", "horizontal" or "vertical"; for a dense network in floats
            also "tiling", "columns" or "swap"; and for any other network "rows".
        objective: What to minimise: the worst node's "values" or "bytes", or the "time" or the
            "energy" of an inference. By default bytes in int8, and values in floats.
        protocol: "direct", in which every reader adds up the partial sums, or "owner".
        memory_weight: The cost of keeping a value, relative to sending one: the paper's k.
        imbalance: How far above an even share of the weights a node may go. For a dense network
            in floats, by default 0.03 unless memory or private inputs rule that out.
        precision: "float" or "int8", for flash, RAM and bytes on the radio. By default int8 for
            a quantised model, and otherwise float.
        packet_size: The payload of the radio's packets.
        seconds: How long to search.
        steps: How many moves to try, in place of `seconds`. The result is then reproducible.
        seed: For the search, and for random weights.

    Raises:
        InputError: A file or a setting is wrong, or the network does not fit.
    """
    from umbel.splitting.loading import load_network
    from umbel.splitting.models.graph_network import GraphNetwork
    from umbel.splitting.plan.nodes import choose_nodes
    from umbel.splitting.plan.sensors import graph_sensors, sensor_of_each_input
    from umbel.splitting.plan.summary import summarise
    from umbel.splitting.search.budget import SearchBudget
    from umbel.splitting.search.layouts import LAYOUTS
    from umbel.splitting.search.planning import one_device_remarks, plan_request
    from umbel.splitting.search.request import SplitRequest

    count = None if nodes is None else whole_number(nodes, "--nodes", maximum=MAX_NODES)
    budget = SearchBudget(parse_seconds(seconds, "--seconds"))
    if steps is not None:
        budget = SearchBudget(steps=whole_number(steps, "--steps"))
    targets, senses, remarks = choose_nodes(fleet, count, flash=flash, ram=ram, fewest=fewest)
    if private_inputs and not (sensors or senses):
        raise InputError("--private-inputs needs to know who senses them; give --sensors")
    objective_name = None if objective is None else options.parse_objective(objective)
    if objective_name in ("time", "energy") and fleet is None:
        raise InputError(f"--objective {objective_name} needs the devices' speeds; give --fleet")
    network, model_remarks = load_network(model, options.parse_seed(seed), input_shape)
    sensed, names = senses if sensors is None else sensors, [node.name for node in targets]
    if isinstance(network, GraphNetwork):
        sensor_of = graph_sensors(sensed, network, names)
    else:
        sensor_of = sensor_of_each_input(sensed, network.sizes[0], names)
    request = SplitRequest(
        network=network,
        nodes=tuple(targets),
        sensors=sensor_of,
        precision=_precision(network, precision),
        objective_name=objective_name,
        packet_bytes=options.parse_packet_size(packet_size),
        layout=parse_choice(layout, "--layout", LAYOUTS, centralized="centralised"),
        has_private_inputs=private_inputs,
        has_owners=options.is_owner_protocol(protocol),
        memory_weight=options.parse_memory_weight(memory_weight),
        imbalance=options.parse_imbalance(imbalance),
        seed=seed,
    )
    plan, fit_remarks = plan_request(request, budget, fewest=fewest)
    if len(plan.nodes) > 1:
        fit_remarks += one_device_remarks(request)
    return summarise(plan, [*model_remarks, *fit_remarks, *remarks])


def _precision(network: Any, word: str | None) -> options.Precision:
    from umbel.splitting.plan.plan import check_precision

    if word is None:
        return "int8" if network.is_int8 else "float"
    return check_precision(network, options.parse_precision(word))


def cost_split(
    plan: SplitPlan | File | Sequence[Any],
    *,
    nodes: int | None = None,
    protocol: str | None = None,
    memory_weight: float | None = None,
    precision: str | None = None,
    packet_size: int | str | None = None,
) -> SplitPlan:
    """Work out what a plan or any assignment costs. Settings that are left out are the plan's.

    Args:
        plan: A plan or its file; or an assignment, or its JSON file, which gets random weights.
        nodes: For a bare assignment: the number of nodes, if the last ones hold no weights.
        protocol: "direct" or "owner".
        memory_weight: As for `plan_split`.
        precision: "float" or "int8".
        packet_size: The payload of the radio's packets.

    Raises:
        InputError: A file or a setting is wrong.
    """
    from umbel.splitting.loading import load_assignment
    from umbel.splitting.plan.overflow import describe_overflow
    from umbel.splitting.plan.plan import NetworkPlan
    from umbel.splitting.plan.summary import summarise
    from umbel.splitting.search.lower_bound import with_lower_bound
    from umbel.splitting.search.problem import with_owners

    count = None if nodes is None else whole_number(nodes, "--nodes", maximum=MAX_NODES)
    loaded, changes = load_assignment(plan, count), dict[str, Any]()
    has_owners = None if protocol is None else options.is_owner_protocol(protocol)
    if isinstance(loaded, NetworkPlan) and has_owners is False:
        changes["placement"] = replace(loaded.placement, owners=None)
    elif isinstance(loaded, NetworkPlan) and has_owners and loaded.placement.owners is None:
        changes["placement"] = with_owners(loaded.placement)
    if memory_weight is not None:
        changes["memory_weight"] = options.parse_memory_weight(memory_weight)
    if precision is not None:
        changes["precision"] = _precision(loaded.network, precision)
    if packet_size is not None:
        changes["packet_bytes"] = options.parse_packet_size(packet_size)
    loaded = replace(loaded, **changes)
    summary = summarise(with_lower_bound(loaded) if isinstance(loaded, NetworkPlan) else loaded)
    remarks = (f"it does not fit: {shortfall}" for shortfall in describe_overflow(summary))
    return replace(summary, remarks=tuple(remarks))


def split_tradeoff(
    model: Any,
    *,
    nodes: Iterable[int] = (1, 2, 4, 8, 16, 32, 64),
    protocol: str = "direct",
    memory_weight: float = 0,
    precision: str | None = None,
    seconds: float | str = 20,
    seed: int = 0,
) -> tuple[TradeoffPoint, ...]:
    """Compare communication and memory, for the best and the plain layouts on each of `nodes`.

    `seconds` is for all the searches together. The other arguments are those of `plan_split`.

    Raises:
        InputError: A file or a setting is wrong.
    """
    from umbel.splitting.loading import load_network
    from umbel.splitting.plan.sensors import sensor_of_each_input
    from umbel.splitting.search.budget import SearchBudget
    from umbel.splitting.search.request import SplitRequest
    from umbel.splitting.search.tradeoff import tradeoff

    budget = SearchBudget(parse_seconds(seconds, "--seconds"))
    network = load_network(model, options.parse_seed(seed))[0]
    request = SplitRequest(
        network=network,
        nodes=(),
        sensors=sensor_of_each_input(None, network.sizes[0], []),
        precision=_precision(network, precision),
        objective_name="values",
        has_owners=options.is_owner_protocol(protocol),
        memory_weight=options.parse_memory_weight(memory_weight),
        seed=seed,
    )
    return tuple(tradeoff(request, options.parse_counts(nodes, "--nodes", MAX_NODES), budget))


def split_figures(
    *, width: int = 10, depth: int = 2, nodes: int = 10, seed: int = 0
) -> SplitFigures:
    """Compute the numbers behind Figs. 3 to 5 of the paper.

    Args:
        width: The paper's N, for Figs. 3 and 4: the neurons in each layer.
        depth: The paper's L: the number of layers of weights.
        nodes: The paper's P: the number of nodes.
        seed: For the searches of Fig. 5, which has N = 5, L = 2 and P = 4.

    Raises:
        InputError: A setting is wrong.
    """
    require("split", "numba")
    from umbel.splitting.models.network import MAX_LAYERS
    from umbel.splitting.search.figures import figures

    return figures(
        whole_number(width, "--width", maximum=1000),
        whole_number(depth, "--depth", maximum=MAX_LAYERS),
        whole_number(nodes, "--nodes", maximum=10**6),
        options.parse_seed(seed),
    )
