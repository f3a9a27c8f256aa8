"""Which other nodes are alive, as far as this node can tell from the probes in both directions."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.protocol import Echo, Probe
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.records import NodeProfile

_RETRY_SECONDS = 0.5


class _ReceivedProbe(NamedTuple):
    at: float
    probe: Probe


class Liveness:
    """The last probe from each node, and the last echo of each. The `Prober` fills it in."""

    def __init__(self, folder: NodeFolder, manifest: ClusterManifest) -> None:
        self.echoes: dict[str, Echo] = {}
        """The last echo of each node that this one can reach."""
        self.problems: dict[str, str] = {}
        """For the user: why a node cannot be reached, or how its app or settings differ."""
        self._folder = folder
        self._manifest = manifest
        self._probes: dict[str, _ReceivedProbe] = {}
        self._download_broke_at = 0.0

    def runs_same_app(self, echo: Echo) -> bool:
        """Whether an echo's sender has this node's app and settings, and a version that fits."""
        if not self._manifest.version.works_with(echo.version):
            return False
        if self._folder.me.is_voter:
            return echo.digest == self._manifest.digest
        return echo.app_digest == self._manifest.app_digest

    def live_voters(self) -> list[Member]:
        """The other voters that this node can reach, and that run the same app."""
        echoes, voters = self.echoes, self._folder.roster.voters
        return [v for v in voters if v.name in echoes and self.runs_same_app(echoes[v.name])]

    async def retry_while_voters_are_missing(self, fetch: Callable[[], Awaitable[bool]]) -> bool:
        """Repeat a fetch until it succeeds, and return whether it did.

        A missing voter may come back with the data. So this gives up only when the fetch has kept
        failing for a while, with every voter in reach and no download broken off.
        """
        folder, missed_voter_at = self._folder, time.monotonic()
        while not await fetch():
            if set(folder.roster.voters) - {folder.me, *self.live_voters()}:
                missed_voter_at = time.monotonic()
            failing_since = max(missed_voter_at, self._download_broke_at)
            if time.monotonic() - failing_since > folder.roster.silence_seconds:
                return False
            await asyncio.sleep(_RETRY_SECONDS)
        return True

    def record_broken_download(self) -> None:
        """Note that a voter was sending a file when the link broke, which no probe may notice."""
        self._download_broke_at = time.monotonic()

    def record_probe(self, name: str, probe: Probe) -> None:
        """Keep a probe that has just come from a node. It serves as that node's heartbeat."""
        self._probes[name] = _ReceivedProbe(time.monotonic(), probe)

    def record_activity(self, name: str) -> None:
        """Count a transfer as a heartbeat, since it may hold up the node's probes."""
        if received := self._probes.get(name):
            self.record_probe(name, received.probe)

    def record_profile(self, name: str, profile: NodeProfile) -> None:
        """Replace the profile in a node's last probe by a newer one, which came with a reply."""
        if (received := self._probes.get(name)) and (report := received.probe.report):
            newer = {"report": report.model_copy(update={"profile": profile})}
            self._probes[name] = received._replace(probe=received.probe.model_copy(update=newer))

    def last_heartbeat_at(self, name: str) -> float:
        """The `time.monotonic` of a node's last heartbeat, or 0."""
        return self._probes[name].at if name in self._probes else 0

    def heard_from(self) -> list[str]:
        """The names of the members whose heartbeats reach this node."""
        return [m.name for m in self._folder.roster.members if self.recent_probe(m.name)]

    def recent_probe(self, name: str) -> Probe | None:
        """A node's last probe, or None if the node has been silent for too long."""
        received = self._probes.get(name)
        if received and time.monotonic() - received.at < self._folder.roster.silence_seconds:
            return received.probe
        return None
