"""The public functions that plan a split. numpy is imported only when one is called."""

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
        nodes: How many there are. By default, all of the fleet.
        fleet: A fleet file or a preset, for each node's flash and RAM.
        flash: Every node's flash, in place of the fleet's.
        ram: Every node's RAM, in place of the fleet's.
        fewest: Use as few of the nodes as will hold the network.
        sensors: Who senses which inputs: a count, for equal runs on the first nodes; patches of a
            square image, such as "2x2"; or the inputs of each node, such as `{0: range(16)}`.
        private_inputs: Keep each sensed input on its node, with all its weights.
        layout: "best", "tiling", "centralised", "horizontal", "vertical", "columns" or "swap".
        protocol: "direct", in which every reader adds up the partial sums, or "owner".
        memory_weight: The paper's k: what a value kept costs against a value sent.
        imbalance: How far above an even share of the weights a node may go. By default 0.03, or
            no limit where memory or private inputs rule that out.
        precision: "float" or "int8", for flash, RAM and bytes on the radio.
        packet_size: The payload of the radio's packets.
        seconds: How long to search.
        steps: How many moves to try, in place of `seconds`. The result then repeats.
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
    limit = parse_seconds(seconds, "--seconds")
    budget = (
        SearchBudget(limit) if steps is None else SearchBudget(steps=whole_number(steps, "--steps"))
    )
    if fleet is not None:
        motes, senses, remarks = fleet_nodes(fleet, count)
    elif count or fewest:
        motes, senses, remarks = plain_nodes(count or MAX_NODES), {}, []
    else:
        raise InputError("say where the network is to go: give --nodes or --fleet")
    for name, size in (("flash", flash), ("ram", ram)):
        if size is not None:
            change = {f"{name}_bytes": parse_bytes(size, f"--{name}")}
            motes = [mote.model_copy(update=change) for mote in motes]
    if fewest and not any(mote.flash_bytes or mote.ram_bytes for mote in motes):
        raise InputError("--fewest needs the nodes' memory; give --flash, --ram or a fleet with it")
    if private_inputs and not (sensors or senses):
        raise InputError("--private-inputs needs to know who senses them; give --sensors")
    network, on_model = load_network(model, options.parse_seed(seed))
    request = fitting.SplitRequest(
        network=network,
        nodes=tuple(motes),
        sensors=sensor_of_each_input(
            senses if sensors is None else sensors, network.sizes[0], [m.name for m in motes]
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
    plan, on_fit = (fitting.fit_fewest if fewest else fitting.fit)(request, budget)
    return summarise(plan, [*remarks, *on_model, *on_fit])


def cost_split(
    plan: SplitPlan | File | Sequence[Any],
    *,
    nodes: int | None = None,
    protocol: str | None = None,
    memory_weight: float | None = None,
    precision: str | None = None,
    packet_size: int | str | None = None,
) -> SplitPlan:
    """Work out what a plan, or any assignment, costs. Settings that are left out are its own.

    Args:
        plan: A plan or its file; or an assignment, or its JSON file, which gets random weights.
        nodes: For a bare assignment, if the last ones hold nothing.
        protocol: "direct" or "owner".
        memory_weight: The paper's k.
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
    found, changes = load_assignment(plan, count), dict[str, Any]()
    if protocol is not None and not options.is_owner_protocol(protocol):
        changes["placement"] = replace(found.placement, owners=None)
    elif protocol is not None and found.placement.owners is None:
        changes["placement"] = with_owners(found.placement)
    if memory_weight is not None:
        changes["memory_weight"] = options.parse_memory_weight(memory_weight)
    if precision is not None:
        changes["precision"] = options.parse_precision(precision)
    if packet_size is not None:
        changes["packet_bytes"] = options.parse_packet_size(packet_size)
    summary = summarise(with_lower_bound(replace(found, **changes)))
    return replace(
        summary, remarks=tuple(f"it does not fit: {t}" for t in describe_overflow(summary))
    )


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
    """Communication against memory, for the best layout and the plain ones on each of `nodes`.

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
        packet_bytes=MICA2_PACKET_BYTES,
        has_owners=options.is_owner_protocol(protocol),
        memory_weight=options.parse_memory_weight(memory_weight),
        seed=seed,
    )
    return tuple(tradeoff(request, options.parse_counts(nodes, "--nodes", MAX_NODES), budget))


def split_figures(
    *, width: int = 10, depth: int = 2, nodes: int = 10, seed: int = 0
) -> SplitFigures:
    """The numbers behind Figs. 3 to 5 of the paper.

    Args:
        width: The paper's N, for Figs. 3 and 4: the neurons in each layer.
        depth: Its L: the layers of weights.
        nodes: Its P.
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
