"""The etcd process that each voter runs."""

import asyncio
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable

from umbel.cluster.daemons import start_daemon
from umbel.cluster.kv.etcd_members import PeerUrls, member_name, peer_url
from umbel.cluster.kv.etcd_program import EtcdProgram
from umbel.cluster.membership.addresses import Address, require_free
from umbel.cluster.membership.node_folder import LEDGER_FILES, NodeFolder
from umbel.errors import InputError, RunError
from umbel.runs.disk import MIN_FREE_BYTES, DiskFullError, write_atomically, writing
from umbel.runtime.processes import describe_exit

_STEADY_SECONDS = 10.0  # an etcd that exits sooner counts as a failed start
_MAX_FAILED_STARTS = 3
_WAL_BYTES = 2 * 64_000_000  # etcd sets aside the file that it writes, and the next
_MAX_LOG_BYTES = 10**7
_DATA_LOST = re.compile("already been bootstrapped|raft log corrupted|permanently removed")
_FLAGS = {
    "pre-vote": "true",  # or a member that comes back from a partition unseats the leader
    "heartbeat-interval": 200,
    "election-timeout": 1000,
    "auto-compaction-mode": "periodic",  # or the history fills its quota
    "auto-compaction-retention": "10s",  # only a watch reads the history, and it can start over
    "max-wals": 2,
    # Or etcd adds no member while one is down. Umbel adds learners, and `revoke` checks the rest.
    "strict-reconfig-check": "false",
    "client-cert-auth": "true",
    "peer-client-cert-auth": "true",
    "log-level": "warn",
    "log-outputs": "stderr",
}


def client_address(listen: Address) -> Address:
    """Where a voter reaches its own etcd. Nobody else does, so this port stays on loopback."""
    return Address("127.0.0.1", listen.port + 1)


class EtcdProcess:
    """Starts etcd, and restarts it when it dies. It cannot outlive the node."""

    def __init__(self, folder: NodeFolder, listen: Address) -> None:
        self._folder = folder
        self._listen = listen
        self._directory = folder.path / "etcd"
        self._log = self._directory / "etcd.log"
        self._program = EtcdProgram(folder.settings.etcd_program)
        has_run = any(folder.path.glob("runs/*/checkpoints/*.blob"))
        if folder.me.is_founder and has_run and not self._has_data():
            raise InputError(self.data_loss_message())  # an empty etcd would train from round 1
        for address in (client_address(listen), listen.plus(2)):
            require_free(address, "etcd, which takes the two ports after the node's own,")
        with writing(self._directory):
            self._directory.mkdir(mode=0o700, exist_ok=True)
        self._set_aside_others_data()
        self.write_revocation_list()

    def write_revocation_list(self) -> None:
        """Shut out revoked voters. etcd reads this file anew for each connection."""
        write_atomically(
            self._directory / "revoked.crl", [bytes.fromhex(self._folder.roster.revocation_list)]
        )

    async def run(
        self, join: Callable[[], Awaitable[PeerUrls]], warn: Callable[[str], None]
    ) -> None:
        """Keep etcd running until cancelled. A voter that was added later first calls `join`."""
        failed_starts = 0
        while True:
            is_new = not self._folder.me.is_founder and not self._has_data()
            peers = await join() if is_new else None
            began = time.monotonic()
            with writing(self._log):
                code = await self._run_once(peers)
            self._raise_if_disk_is_full()
            failed_starts = failed_starts + 1 if time.monotonic() - began < _STEADY_SECONDS else 1
            if failed_starts > _MAX_FAILED_STARTS:
                raise RunError(self._failure_message(code))
            warn(f"this node's etcd {describe_exit(code)}, and is started again")
            await asyncio.sleep(failed_starts - 1)

    async def _run_once(self, peers: PeerUrls | None) -> int:
        command = self._program.command(self._flags(peers))
        is_long = self._log.exists() and self._log.stat().st_size > _MAX_LOG_BYTES
        with self._log.open("wb" if is_long else "ab") as log:
            process, lifeline = start_daemon(command, log, self._program.environment)
        try:
            while process.poll() is None:
                await asyncio.sleep(0.5)
                if os.path.getsize(self._log) > _MAX_LOG_BYTES:  # noqa: PTH202
                    os.truncate(self._log, 0)  # etcd logs all the time while a peer is down
            return process.returncode
        finally:
            process.kill()  # this is safe: etcd syncs each write before it acknowledges it
            process.wait()
            os.close(lifeline)

    def _flags(self, joined: PeerUrls | None) -> dict[str, object]:
        folder, me, client = self._folder, self._folder.me, client_address(self._listen)
        everyone = (*folder.roster.members, *folder.roster.revoked)
        founders = {member_name(m): peer_url(m) for m in everyone if m.is_founder or m == me}
        files = (folder.path / name for name in LEDGER_FILES)
        tls = dict(zip(("trusted-ca-file", "cert-file", "key-file"), files, strict=True))
        return {
            "name": member_name(me),
            "data-dir": self._directory / "data",
            "listen-client-urls": f"https://{client}",
            "advertise-client-urls": f"https://{client}",
            "listen-peer-urls": f"https://{self._listen.plus(2)}",
            "initial-advertise-peer-urls": peer_url(me),
            "initial-cluster": ",".join(f"{n}={url}" for n, url in (joined or founders).items()),
            "initial-cluster-state": "new" if me.is_founder else "existing",
            "initial-cluster-token": folder.roster.cluster,
            **tls,
            **{f"peer-{flag}": file for flag, file in tls.items()},
            **{f"{side}-crl-file": self._directory / "revoked.crl" for side in ("client", "peer")},
            **_FLAGS,
        }

    def _has_data(self) -> bool:
        return any(self._directory.glob("data/*/wal/*"))

    def _set_aside_others_data(self) -> None:
        """Make room if this folder was copied over that of a voter which has been revoked."""
        owner, data = self._directory / "member", self._directory / "data"
        name = member_name(self._folder.me)
        if owner.exists() and owner.read_bytes().strip() != name.encode() and data.exists():
            with writing(data):
                data.rename(self._directory / f"data-before-{name}")
        write_atomically(owner, [name.encode()])

    def data_loss_message(self) -> str:
        """For the user: what to do about a voter that has lost its etcd's data."""
        name = self._folder.me.name
        return (
            f"{name} has been a member of the ledger, and its data in {self._directory} is lost. "
            f"If a majority of the voters has its own, run `umbel cluster revoke DIR {name}`, and "
            "add it again. If not, `umbel cluster pull` the weights, and make a new cluster"
        )

    def _raise_if_disk_is_full(self) -> None:
        """Raise if etcd has exited for lack of space, which it may have had no room to log."""
        has_said_so = b"no space left on device" in self._log.read_bytes()[-4000:]
        free_bytes = shutil.disk_usage(self._directory).free
        if free_bytes < (_WAL_BYTES if has_said_so else 0) + MIN_FREE_BYTES:
            raise DiskFullError(f"etcd cannot write to {self._directory}: no space is left")

    def _failure_message(self, code: int) -> str:
        output = self._log.read_text(errors="replace")[-20_000:]
        if _DATA_LOST.search(output):
            return self.data_loss_message()
        last = output.strip().rpartition("\n")[2][:500]
        return f"etcd {describe_exit(code)} each time that it started; {self._log} ends:\n{last}"
