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
from umbel.units import parse_bytes, parse_choice, parse_seconds, whole_number


def plan_split(
    model: Any,
    *,
    nodes: int | None = None,
    fleet: File | None = None,
    flash: int | str | None = None,
    ram: int | str | None = None,
    fewest: bool = False,
    sensors: Sensors | None = None,
    private_inputs: bool = False,
    layout: str = "best",
    protocol: str = "direct",
    memory_weight: float = 0,
    imbalance: float | str | None = None,
    precision: str = "float",
    packet_size: int | str = MICA2_PACKET_BYTES,
    seconds: float | str = 10,
    steps: int | None = None,
    seed: int = 0,
) -> SplitPlan:
    """Decide which node holds each weight of a fully connected network.

    Args:
        model: An ONNX file, a torch module, a scikit-learn MLP or pipeline, a plan or its file, or
            a list of layer sizes, which get random weights.
        nodes: The number of nodes. By default, all those of the fleet.
        fleet: A fleet file or a preset, for each node's flash and RAM.
        flash: Every node's flash, in place of the fleet's.
        ram: Every node's RAM, in place of the fleet's.
        fewest: Use as few of the nodes as will hold the network.
        sensors: Who senses which inputs: a count, for equal runs on the first nodes; patches of a
            square image, such as "2x2"; or the inputs of each node, such as `{0: range(16)}`.
        private_inputs: Keep each sensed input on its node, with all its weights.
        layout: "best", "tiling", "centralised", "horizontal", "vertical", "columns" or "swap".
        protocol: "direct", in which every reader adds up the partial sums, or "owner".
        memory_weight: The cost of keeping a value, relative to sending one: the paper's k.
        imbalance: How far above an even share of the weights a node may go. By default 0.03, or
            no limit where memory or private inputs rule that out.
        precision: "float" or "int8", for flash, RAM and bytes on the radio.
        packet_size: The payload of the radio's packets.
        seconds: How long to search.
        steps: How many moves to try, in place of `seconds`. The result is then reproducible.
        seed: For the search, and for random weights.

    Raises:
        InputError: A file or a setting is wrong, or the network does not fit.
    """
    from umbel.splitting.loading import load_network
    from umbel.splitting.plan.nodes import fleet_nodes, plain_nodes
    from umbel.splitting.plan.sensors import sensor_of_each_input
    from umbel.splitting.plan.summary import summarise
    from umbel.splitting.search import fitting
    from umbel.splitting.search.budget import SearchBudget
    from umbel.splitting.search.layouts import LAYOUTS

    count = None if nodes is None else whole_number(nodes, "--nodes", maximum=MAX_NODES)
    budget = SearchBudget(parse_seconds(seconds, "--seconds"))
    if steps is not None:
        budget = SearchBudget(steps=whole_number(steps, "--steps"))
    if fleet is not None:
        targets, senses, remarks = fleet_nodes(fleet, count)
    elif count or fewest:
        targets, senses, remarks = plain_nodes(count or MAX_NODES), {}, []
    else:
        raise InputError("say where the network is to go: give --nodes or --fleet")
    for name, size in (("flash", flash), ("ram", ram)):
        if size is not None:
            change = {f"{name}_bytes": parse_bytes(size, f"--{name}")}
            targets = [node.model_copy(update=change) for node in targets]
    if fewest and not any(node.flash_bytes or node.ram_bytes for node in targets):
        raise InputError("--fewest needs the nodes' memory; give --flash, --ram or a fleet with it")
    if private_inputs and not (sensors or senses):
        raise InputError("--private-inputs needs to know who senses them; give --sensors")
    network, model_remarks = load_network(model, options.parse_seed(seed))
    request = fitting.SplitRequest(
        network=network,
        nodes=tuple(targets),
        sensors=sensor_of_each_input(
            senses if sensors is None else sensors,
            network.sizes[0],
            [node.name for node in targets],
        ),
        precision=options.parse_precision(precision),
        packet_bytes=options.parse_packet_size(packet_size),
        layout=parse_choice(layout, "--layout", LAYOUTS, centralized="centralised"),
        has_private_inputs=private_inputs,
        has_owners=options.is_owner_protocol(protocol),
        memory_weight=options.parse_memory_weight(memory_weight),
        imbalance=options.parse_imbalance(imbalance),
        seed=seed,
    )
    plan, fit_remarks = (fitting.fit_fewest if fewest else fitting.fit)(request, budget)
    return summarise(plan, [*remarks, *model_remarks, *fit_remarks])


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
    from umbel.splitting.plan.summary import summarise
    from umbel.splitting.search.lower_bound import with_lower_bound
    from umbel.splitting.search.problem import with_owners

    count = None if nodes is None else whole_number(nodes, "--nodes", maximum=MAX_NODES)
    loaded, changes = load_assignment(plan, count), dict[str, Any]()
    if protocol is not None and not options.is_owner_protocol(protocol):
        changes["placement"] = replace(loaded.placement, owners=None)
    elif protocol is not None and loaded.placement.owners is None:
        changes["placement"] = with_owners(loaded.placement)
    if memory_weight is not None:
        changes["memory_weight"] = options.parse_memory_weight(memory_weight)
    if precision is not None:
        changes["precision"] = options.parse_precision(precision)
    if packet_size is not None:
        changes["packet_bytes"] = options.parse_packet_size(packet_size)
    summary = summarise(with_lower_bound(replace(loaded, **changes)))
    remarks = (f"it does not fit: {shortfall}" for shortfall in describe_overflow(summary))
    return replace(summary, remarks=tuple(remarks))


def split_tradeoff(
    model: Any,
    *,
    nodes: Iterable[int] = (1, 2, 4, 8, 16, 32, 64),
    protocol: str = "direct",
    memory_weight: float = 0,
    precision: str = "float",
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
    from umbel.splitting.search.fitting import SplitRequest
    from umbel.splitting.search.tradeoff import tradeoff

    budget = SearchBudget(parse_seconds(seconds, "--seconds"))
    network = load_network(model, options.parse_seed(seed))[0]
    request = SplitRequest(
        network=network,
        nodes=(),
        sensors=sensor_of_each_input(None, network.sizes[0], []),
        precision=options.parse_precision(precision),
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
