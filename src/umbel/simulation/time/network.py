"""Works out how long calls take on a fleet's devices and links. Nothing here really waits."""

import math
import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Message

from umbel.arrays import Floats
from umbel.fleet.fleet import Fleet
from umbel.fleet.links import UNREACHABLE_SECONDS, Links
from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault, late_fault
from umbel.flower.codec.compression.model import guess_wire_bytes
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.flower.codec.content import sizes_of, wire_size
from umbel.flower.patches.versions import DEFAULT_TTL
from umbel.rounds.client_states import ClientStates, HeldState
from umbel.rounds.network import Arrival, Network
from umbel.rounds.statistics import category
from umbel.selection.history import ClientHistory, Clients
from umbel.simulation.time.awake import AwakeNodes
from umbel.simulation.time.calibration import WORK, Calibration
from umbel.simulation.time.clock import Clock

_PROBES = 4
_GUESSED_EXAMPLES = 100.0  # until the first reply has a count
_EXAMPLES_GAIN = 0.1  # the weight of one reply in the moving average
_PROBE = 2  # a stream of random numbers


def transfer_seconds(size_bytes: Any, rate_bps: Any, loss: Any) -> Any:
    """The time to carry bytes over a link, with the packets that are sent again."""
    return 8 * size_bytes / (rate_bps * (1 - loss))


class Route(NamedTuple):
    """What is known of a call when it is sent. Its random parts have been drawn."""

    client: int
    message_type: str
    hub: int | None
    is_online: bool
    lost: Fault | None
    """Why no reply will come, if none will."""
    rtt_seconds: float = 0.0
    loss: float = 0.0
    overhead_seconds: float = 0.0
    awake_seconds: float = math.inf
    """How long after the send the device goes offline."""

    def outcome(self, seconds: float) -> tuple[float, Fault | None]:
        """When the server hears of a call that would take this long, and why it is lost, if so."""
        if seconds <= self.awake_seconds:
            return seconds, self.lost
        lost = Fault("dropout", f"client {self.client} went offline during the call")
        return min(seconds, self.awake_seconds + UNREACHABLE_SECONDS), lost


class VirtualNetwork(Network):
    """Each call takes a round trip, its download, its computing, its upload and its overhead.

    Nothing here depends on the host. Each random draw is seeded by the run's seed and the call.
    """

    def __init__(
        self,
        fleet: Fleet,
        seed: int,
        clock: Clock,
        calibration: Calibration,
        client_states: ClientStates,
        compression: CompressionScheme | None = None,
    ) -> None:
        super().__init__(fleet.size)
        self.aggregator = fleet.first_aggregator
        self._fleet = fleet
        self._seed = seed
        self._clock = clock
        self._calibration = calibration
        self._client_states = client_states
        self._compression = compression
        self._sends = 0
        self._is_server_warm = False
        self._usual_examples: float | None = None
        self._warm: set[int] = set()
        self._last_work: dict[tuple[int, str], float] = {}
        self._states_before: dict[int, HeldState] = {}
        self._transfer_seconds = self._training_seconds = 0.0
        """Summed over this round's training calls."""
        self._links_in = lru_cache(1)(lambda _epoch, node: fleet.links_to(node, self.now))
        self._means_in = lru_cache(1)(lambda _epoch: fleet.mean_latencies(self.now))
        self.awake = AwakeNodes(fleet, seed)

    @property
    def now(self) -> float:
        """The simulated time in seconds."""
        return self._clock.now

    def describe(self, client: int) -> tuple[str, Mapping[str, object]]:
        """A node's name and traits."""
        return self._fleet.names[client], self._fleet.kinds[self._fleet.devices.kind[client]].traits

    def online(self) -> Clients:
        """The nodes that are awake, and whose link to the aggregator is up."""
        return np.flatnonzero(self._is_online())

    def possible_aggregators(self) -> Clients:
        """The nodes that are running, whether or not the aggregator reaches them."""
        return np.flatnonzero(self.awake.at(self.now))

    def pause(self, count: int) -> None:
        """Move the clock on to the next time at which `count` nodes may be online."""
        is_reachable = self._links().loss < 1
        self._clock.now = self.awake.time_with(count, self.now, is_reachable, self.aggregator)

    def probed(self, history: ClientHistory, number: int) -> ClientHistory:
        """Draw this round's latency probes. They run beside the training, and take no time."""
        rtt, jitter, loss = (figure[:, None] for figure in self._links())
        rng, shape = np.random.default_rng([self._seed, number, _PROBE]), (self.clients, _PROBES)
        probes = rtt * _jitter_factor(rng.standard_normal(shape), rtt, jitter)
        probes[rng.random(shape) < loss] = np.nan
        online = self.online()
        return history.after_probes(online, probes[online])

    def mean_latencies(self) -> Floats:
        """Each node's mean round trip to the others."""
        return self._means_in(self._fleet.epoch_at(self.now))

    def guess_busy_seconds(self, model_bytes: int, count: int) -> Floats:
        """Estimate from each device's speed, for as many examples as clients have on average."""
        nodes = np.arange(self.clients)
        calibrated_seconds = self._calibration.guess(has_begun=self._usual_examples is not None)
        examples = self._usual_examples or _GUESSED_EXAMPLES
        computing = examples * self._example_seconds(nodes, calibrated_seconds)
        computing *= self._calibration.train_factor
        computing += self._fleet.devices.overhead_seconds
        down_bytes, up_bytes = guess_wire_bytes(model_bytes, self._compression)
        with np.errstate(divide="ignore", invalid="ignore"):
            seconds: Floats = computing + self._link_seconds(
                nodes, self.aggregator, self._links().loss, down_bytes, up_bytes, count
            )
        return seconds

    def hand_over(self, node: int, size_bytes: int, reason: str) -> None:
        """Send the model and the strategy's state to a node, which then has the role."""
        links = self._links()
        if links.loss[node] == 1:  # the successor notices the silence, and uses its own copy
            self._clock.now += UNREACHABLE_SECONDS
        else:
            seconds = self._link_seconds(node, self.aggregator, links.loss[node], size_bytes, 0, 1)
            self._clock.now += float(links.rtt_seconds[node] + seconds)
        self.aggregator = node

    def remember_states(self, clients: Iterable[int]) -> None:
        """Before a phase's calls run, keep the states that `end_phase` may have to put back."""
        self._states_before = {client: self._client_states.held(client) for client in clients}

    def arrivals(
        self, messages: Sequence[Message], sizes: Mapping[int, int], replies: Sequence[Message]
    ) -> list[Arrival]:
        """When each reply to a phase's messages would come. `sizes` are by client."""
        self._sends += 1
        ttls = {client_of(m.metadata.dst_node_id): ttl_of(m) for m in messages}
        arrivals, count = [], self.sharers(messages)
        for reply in replies:
            client = client_of(reply.metadata.src_node_id)
            route = self.route(client, reply.metadata.message_type, self._sends)
            seconds, lost = 0.0, route.lost
            if route.is_online:
                work = self._calibration.work_in(reply)
                seconds = self.call_seconds(route, sizes.get(client, 0), count, work, reply)
                self.note_transfers(route, sizes.get(client, 0), count, reply, seconds)
                seconds, lost = route.outcome(seconds)
            if seconds > (ttl := ttls.get(client, math.inf)):
                seconds, lost = ttl, late_fault(client, ttl)
            arrivals.append(Arrival(reply, seconds, lost))
        if messages and messages[0].metadata.message_type.startswith("train"):
            counts = [work for reply in replies if (work := self._calibration.work_in(reply))]
            self._usual_examples = sum(counts) / len(counts) if counts else self._usual_examples
        return arrivals

    def sharers(self, messages: Sequence[Message]) -> int:
        """How many of these messages go over the aggregator's link, which its own does not."""
        return sum(client_of(m.metadata.dst_node_id) != self.aggregator for m in messages)

    def end_phase(self, seconds: float, unfinished: Collection[int]) -> None:
        """Move the clock on. A client that would not have finished keeps the state that it had."""
        self._clock.now += seconds
        for client in unfinished:
            self._client_states.put(client, self._states_before.get(client))
        self._states_before = {}

    def end_round(self) -> None:
        """Move the clock on by the server's own time, and by the commit's."""
        self._clock.now += (self._fleet.server_seconds or 0) + (self._fleet.commit_seconds or 0)
        if not self._is_server_warm:
            self._is_server_warm = True
            self._clock.now += self._fleet.server_warmup_seconds or 0

    def route(self, client: int, message_type: str, draw: object) -> Route:
        """Begin a call. `draw` tells it from the client's other calls, and seeds what is random."""
        hub, links = self.aggregator, self._links()
        rtt, jitter, loss = (float(figure[client]) for figure in links)
        awake_seconds = math.inf if client == hub else self.awake.seconds_left(client, self.now)
        if client != hub and not (awake_seconds and loss < 1):
            offline = Fault("dropout", f"client {client} is offline")
            return Route(client, message_type, hub, False, offline)
        if jitter or loss:
            rng = self._random_for(draw, client, "link")
            tries = 1 + int(math.log(1 - rng.random(), loss)) if loss else 1
            rtt *= tries * _jitter_factor(rng.gauss(), rtt, jitter)
        dropout = self._fleet.devices.dropout[client] * (client != hub)
        is_lost = dropout and self._random_for(draw, client, "dropout").random() < dropout
        lost = Fault("dropout", f"client {client} dropped out") if is_lost else None
        overhead_seconds = self._charge_overhead(client, message_type)
        return Route(
            client, message_type, hub, True, lost, rtt, loss, overhead_seconds, awake_seconds
        )

    def call_seconds(
        self, route: Route, sent_bytes: int, count: int, work: float, reply: Message | None
    ) -> float:
        """The time from the send of one of `count` messages to the arrival of its reply."""
        reply_bytes = wire_size(reply) if reply else 0
        seconds = route.rtt_seconds + self._link_seconds(
            route.client, route.hub, route.loss, sent_bytes, reply_bytes, count
        )
        return float(seconds + self._computing_seconds(route, work) + route.overhead_seconds)

    def note_transfers(
        self, route: Route, sent_bytes: int, count: int, reply: Message, seconds: float
    ) -> None:
        """Record how much of a call's `seconds` its message and its reply have taken."""
        if category(route.message_type) == "train" and reply.has_content():
            self._training_seconds += seconds
            self._transfer_seconds += float(
                self._link_seconds(
                    route.client, route.hub, route.loss, sent_bytes, wire_size(reply), count
                )
            )

    def take_link_share(self) -> dict[str, float]:
        """The "link_share" of the training calls that have been noted since this was last asked."""
        transfers, total = self._transfer_seconds, self._training_seconds
        self._transfer_seconds = self._training_seconds = 0.0
        return {"link_share": round(transfers / total, 6)} if total else {}

    def note_work(self, route: Route, work: float) -> None:
        """Record how much a client had computed for a reply that has arrived."""
        self._last_work[route.client, route.message_type] = work

    def note_examples(self, examples: float) -> None:
        """Update the usual number of examples from one reply to training, unless that has none."""
        if examples:
            usual = self._usual_examples or examples
            self._usual_examples = usual + _EXAMPLES_GAIN * (examples - usual)

    def last_work(self, route: Route) -> float:
        """What `note_work` was last told of this client and message type, or else 0."""
        return self._last_work.get((route.client, route.message_type), 0.0)

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {
            "now": self.now,
            "aggregator": self.aggregator,
            "sends": self._sends,
            "is_server_warm": self._is_server_warm,
            "usual_examples": self._usual_examples,
            "warm": np.fromiter(sorted(self._warm), np.int64),
            "last_work": self._last_work,
            "transfers": (self._transfer_seconds, self._training_seconds),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self._clock.now, self.aggregator = state["now"], state["aggregator"]
        self._sends, self._usual_examples = state["sends"], state["usual_examples"]
        self._warm = set(map(int, state["warm"]))
        self._is_server_warm = state.get("is_server_warm", True)  # optional in format 1
        self._last_work = state.get("last_work", {})  # optional in format 1
        self._transfer_seconds, self._training_seconds = state.get("transfers", (0.0, 0.0))

    def _links(self) -> Links:
        return self._links_in(self._fleet.epoch_at(self.now), self.aggregator)

    def _link_seconds(
        self, nodes: Any, hub: int | None, loss: Any, down_bytes: int, up_bytes: int, count: int
    ) -> Any:
        """The time to download and upload, if `count` clients share the aggregator's link."""
        fleet, devices, count = self._fleet, self._fleet.devices, max(count, 1)
        hub_up = fleet.server_uplink_bps if hub is None else devices.uplink_bps[hub]
        hub_down = fleet.server_downlink_bps if hub is None else devices.downlink_bps[hub]
        down = transfer_seconds(
            down_bytes, np.minimum(devices.downlink_bps[nodes], hub_up / count), loss
        )
        up = transfer_seconds(
            up_bytes, np.minimum(devices.uplink_bps[nodes], hub_down / count), loss
        )
        return (down + up) * (nodes != hub)

    def _charge_overhead(self, client: int, message_type: str) -> Any:
        """A call's fixed cost on its device. A client's first training has a warm-up too."""
        devices, is_training = self._fleet.devices, category(message_type) == "train"
        if is_training and devices.warmup_seconds[client] and client not in self._warm:
            self._warm.add(client)
            return devices.overhead_seconds[client] + devices.warmup_seconds[client]
        return devices.overhead_seconds[client]

    def _computing_seconds(self, route: Route, work: float) -> Any:
        if not work:
            return 0.0
        evaluation_seconds = self._fleet.devices.evaluation_seconds[route.client]
        is_evaluation = category(route.message_type) == "evaluate"
        calibration = self._calibration
        work *= calibration.evaluate_factor if is_evaluation else calibration.train_factor
        if is_evaluation and not np.isnan(evaluation_seconds):
            return work / WORK["evaluate"] * evaluation_seconds
        return work * self._example_seconds(route.client, calibration.seconds())

    def _example_seconds(self, nodes: Any, calibrated_seconds: float) -> Any:
        devices = self._fleet.devices
        given = devices.example_seconds[nodes]
        return np.where(np.isnan(given), calibrated_seconds / devices.speed[nodes], given)

    def _is_online(self) -> Any:
        is_online = self.awake.at(self.now) & (self._links().loss < 1)
        if self.aggregator is not None:
            is_online[self.aggregator] = True
        return is_online

    def _random_for(self, draw: object, client: int, purpose: str) -> random.Random:
        return random.Random(f"{self._seed} {draw} {client} {purpose}")


def ttl_of(message: Message) -> float:
    """The TTL that the app has set. Flower's default would cut off a very slow device unasked."""
    return math.inf if message.metadata.ttl == DEFAULT_TTL else message.metadata.ttl


def sizes_by_client(messages: Sequence[Message]) -> dict[int, int]:
    """The size of the message for each client."""
    clients = (client_of(message.metadata.dst_node_id) for message in messages)
    return dict(zip(clients, sizes_of(messages), strict=True))


def _jitter_factor(normal: Any, rtt: Any, jitter: Any) -> Any:
    """A lognormal factor that keeps a round trip's mean, and makes the jitter its deviation."""
    variance = np.log1p((jitter / np.maximum(rtt, 1e-9)) ** 2)
    return np.exp(np.sqrt(variance) * normal - variance / 2)
