"""A voter's own member of etcd."""

import asyncio
import os
import platform
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable
from typing import Any

from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.membership.addresses import Address
from umbel.cluster.membership.node_folder import LEDGER_FILES, NodeFolder
from umbel.cluster.membership.roster import Member, Roster
from umbel.errors import InputError, RunError
from umbel.runs.disk import write_whole
from umbel.runtime.processes import describe_exit, tie

Peers = dict[str, str]
"""The name of each member of etcd, and the URL at which the others reach it."""

_VERSIONS = ((3, 4), (3, 5), (3, 6))
_GO_ARCH = {"aarch64": "arm64", "armv7l": "arm", "armv6l": "arm", "armv8l": "arm", "i686": "386"}
_STEADY_SECONDS = 10.0  # one that exits sooner has failed to start
_MAX_FAILED_STARTS = 3
_MAX_LOG_BYTES = 10**7
_LOST = re.compile("already been bootstrapped|raft log corrupted|permanently removed")
_FLAGS = {
    "pre-vote": "true",  # or a member that comes back from a partition unseats the leader
    "heartbeat-interval": 200,
    "election-timeout": 1000,
    "auto-compaction-mode": "periodic",  # or the history fills its quota
    "auto-compaction-retention": "5m",
    "snapshot-count": 2000,  # so many entries stay in memory
    "max-wals": 2,
    "max-snapshots": 2,
    "client-cert-auth": "true",
    "peer-client-cert-auth": "true",
    "logger": "zap",
    "log-level": "warn",
    "log-outputs": "stderr",
}


def name_of(member: Member) -> str:
    """Its name in etcd. One that is revoked and added again is another member."""
    return f"{member.name}-{member.serial:x}"


def peer_url(member: Member) -> str:
    """Where the other members reach it."""
    return f"https://{member.address and member.address.plus(2)}"


def client_address(listen: Address) -> Address:
    """A voter talks to its own member alone, so this port never faces the network."""
    return Address("127.0.0.1", listen.port + 1)


class EtcdMember:
    """Starts etcd, and starts it again when it dies. It dies with this process."""

    def __init__(self, folder: NodeFolder, listen: Address) -> None:
        self._folder = folder
        self._listen = listen
        self._home = folder.path / "etcd"
        self._log = self._home / "etcd.log"
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("ETCD_") or name.lower().endswith("_proxy"))
        } | {
            "ETCD_UNSUPPORTED_ARCH": _GO_ARCH.get(platform.machine(), ""),
            "GOMAXPROCS": "1",  # idle threads of Go's spin, and the cores are for training
        }
        self._program, self._version = self._find()
        if not self._has_data() and any(folder.path.glob("runs/*/checkpoints/*.blob")):
            raise InputError(self._loss())  # it would found a new ledger, and train from round 1
        for address in (client_address(listen), listen.plus(2)):
            require_free(address, "etcd, which takes the two ports after the node's own,")
        self._home.mkdir(mode=0o700, exist_ok=True)
        self.shut_out_the_revoked()

    def shut_out_the_revoked(self) -> None:
        """etcd reads this list anew for each connection."""
        write_whole(
            self._home / "revoked.crl", [bytes.fromhex(self._folder.roster.revocation_list)]
        )

    async def run(self, join: Callable[[], Awaitable[Peers]], tell: Callable[[str], None]) -> None:
        """Keep it running for ever. `join` has a member that is no founder admitted."""
        failed_starts = 0
        while True:
            is_new = not self._folder.me.is_founder and not self._has_data()
            peers = await join() if is_new else None
            began = time.monotonic()
            code = await self._run_once(peers)
            failed_starts = failed_starts + 1 if time.monotonic() - began < _STEADY_SECONDS else 1
            if failed_starts > _MAX_FAILED_STARTS:
                raise RunError(self._why_it_fails(code))
            tell(f"this node's etcd {describe_exit(code)}, and is started again")
            await asyncio.sleep(failed_starts - 1)

    async def _run_once(self, peers: Peers | None) -> int:
        theirs, lifeline = os.pipe()
        is_long = self._log.exists() and self._log.stat().st_size > _MAX_LOG_BYTES
        with self._log.open("wb" if is_long else "ab") as log:
            process = subprocess.Popen(
                [self._program, *(f"--{k}={v}" for k, v in self._flags(peers).items())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                pass_fds=[theirs],
                process_group=0,
            )
        try:
            tie(theirs, process.pid)
            while process.poll() is None:
                await asyncio.sleep(0.5)
                if os.path.getsize(self._log) > _MAX_LOG_BYTES:  # noqa: PTH202
                    os.truncate(self._log, 0)  # it complains all the time while a peer is down
            return process.returncode
        finally:
            process.kill()  # it has synced whatever it has acknowledged
            process.wait()
            os.close(theirs)
            os.close(lifeline)

    def _flags(self, joined: Peers | None) -> dict[str, object]:
        folder, me, client = self._folder, self._folder.me, client_address(self._listen)
        everyone = (*folder.roster.members, *folder.roster.revoked)
        founders = {name_of(m): peer_url(m) for m in everyone if m.is_founder or m == me}
        files = (folder.path / name for name in LEDGER_FILES)
        tls = dict(zip(("trusted-ca-file", "cert-file", "key-file"), files, strict=True))
        # A peer is known by its certificate. Its address may be a router's or a tunnel's.
        any_address = (
            "experimental-" * (self._version < (3, 6)) + "peer-skip-client-san-verification"
        )
        return {
            "name": name_of(me),
            "data-dir": self._home / "data",
            "listen-client-urls": f"https://{client}",
            "advertise-client-urls": f"https://{client}",
            "listen-peer-urls": f"https://{self._listen.plus(2)}",
            "initial-advertise-peer-urls": peer_url(me),
            "initial-cluster": ",".join(f"{n}={url}" for n, url in (joined or founders).items()),
            "initial-cluster-state": "new" if me.is_founder else "existing",
            "initial-cluster-token": folder.roster.cluster,
            **tls,
            **{f"peer-{flag}": file for flag, file in tls.items()},
            **{f"{side}-crl-file": self._home / "revoked.crl" for side in ("client", "peer")},
            any_address: "true",
            **_FLAGS,
        }

    def _find(self) -> tuple[str, tuple[int, ...]]:
        wanted = self._folder.settings.etcd_program
        advice = (
            "install it, as with `sudo apt-get install etcd-server`, or set etcd_program in "
            "node.toml. Nodes on one machine can do without: `umbel cluster init --ledger sqlite`"
        )
        if not (program := shutil.which(os.path.expanduser(wanted))):  # noqa: PTH111
            raise InputError(f'a voter needs etcd, and there is no program "{wanted}"; {advice}')
        said = subprocess.run([program, "--version"], capture_output=True, env=self._environment)
        found = re.search(rb"etcd Version: (\d+)\.(\d+)", said.stdout)
        if not found or (version := tuple(map(int, found.groups()))) not in _VERSIONS:
            raise InputError(f"{program} is not etcd 3.4, 3.5 or 3.6; {advice}")
        return program, version

    def _has_data(self) -> bool:
        return any(self._home.glob("data/*/wal/*"))

    def _loss(self) -> str:
        name = self._folder.me.name
        return (
            f"{name} has been a member of the ledger, and its data in {self._home} is lost. If a "
            f"majority of the voters has its own, run `umbel cluster revoke DIR {name}`, and add "
            "it again. If not, `umbel cluster pull` the weights, and make a new cluster"
        )

    def _why_it_fails(self, code: int) -> str:
        said = self._log.read_text(errors="replace")[-20_000:]
        if _LOST.search(said):
            return self._loss()
        last = said.strip().rpartition("\n")[2][:500]
        return f"etcd {describe_exit(code)} each time that it started; {self._log} ends:\n{last}"


def require_free(address: Address, user: str) -> None:
    """Raise unless a port can be listened on."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise InputError(
            f"{user} cannot listen on {address}: {os.strerror(error.errno or 0)}; stop what uses "
            "that port, or make the cluster with other ports"
        ) from None


async def admit(ledger: EtcdStore, newcomer: Member, roster: Roster) -> Peers:
    """Add a member as a learner, which cannot cost the others their majority, and list them all."""
    await dismiss_the_revoked(ledger, roster)
    if not any(peer_url(newcomer) in m["peerURLs"] for m in await _members(ledger)):
        await ledger.call(
            "cluster/member/add", {"peerURLs": [peer_url(newcomer)], "isLearner": True}
        )
    names = {peer_url(voter): name_of(voter) for voter in roster.voters}
    urls = {member["peerURLs"][0]: member.get("name") for member in await _members(ledger)}
    return {name or names.get(url, "unknown"): url for url, name in urls.items()}


async def reconcile(ledger: EtcdStore, roster: Roster) -> bool:
    """Bring etcd's members in line with the roster, and say whether all voters are among them."""
    await dismiss_the_revoked(ledger, roster)
    members = await _members(ledger)
    for learner in (member for member in members if member.get("isLearner")):
        await ledger.call("cluster/member/promote", {"ID": learner["ID"]})  # once it has caught up
    present = {member["peerURLs"][0] for member in members}
    return all(peer_url(voter) in present for voter in roster.voters)


async def dismiss_the_revoked(ledger: EtcdStore, roster: Roster) -> None:
    """Remove those members. One that is not known is left alone, as this roster may be old."""
    revoked = [member for member in roster.revoked if member.is_voter]
    urls = {peer_url(m) for m in revoked} - {peer_url(voter) for voter in roster.voters}
    for member in await _members(ledger) if revoked else ():
        if member.get("name") in map(name_of, revoked) or member["peerURLs"][0] in urls:
            await ledger.call("cluster/member/remove", {"ID": member["ID"]})


async def raft_leader(ledger: EtcdStore, roster: Roster) -> Member | None:
    """The voter whose member leads etcd's Raft, as far as this one's knows."""
    leader = (await ledger.call("maintenance/status", {}) or {}).get("leader")
    urls = [member["peerURLs"][0] for member in await _members(ledger) if member["ID"] == leader]
    return next((voter for voter in roster.voters if peer_url(voter) in urls), None)


async def pass_lead(ledger: EtcdStore, successor: Member) -> None:
    """Have this voter's member, which leads, give that up to another's."""
    for member in await _members(ledger):
        if peer_url(successor) in member["peerURLs"]:
            await ledger.call("maintenance/transfer-leadership", {"targetID": member["ID"]})


async def _members(ledger: EtcdStore) -> list[Any]:
    if not (answer := await ledger.call("cluster/member/list", {})):
        raise UnavailableError("etcd does not list its members")
    return list(answer["members"])
