"""The folder that `umbel cluster init` writes: the authority's keys, and a folder for each node."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import tomli_w

from umbel.cluster.membership import rules
from umbel.cluster.membership.certificates import Authority, Credentials
from umbel.cluster.membership.node_folder import (
    FORMAT_VERSION,
    LEDGER_FILES,
    NODE_FILES,
    ROSTER,
    SETTINGS,
    read_roster,
    replace_private,
    write_private,
)
from umbel.cluster.membership.roster import Member, Roster, SignedRoster
from umbel.cluster.membership.signed import SignedDocument
from umbel.cluster.schema import Record
from umbel.errors import InputError
from umbel.files import CREDENTIAL, read_bytes
from umbel.runs.disk import write_atomically, writing

_Signed = TypeVar("_Signed", bound=SignedDocument)

AUTHORITY = "_authority"  # no node's name begins like this
_RENEWED = "_renewed"
_SQLITE = "_ledger.sqlite"
_VOTER = "voter"


class ExternalEtcd(NamedTuple):
    """An etcd that the user runs."""

    endpoints: Sequence[str]
    credentials: Credentials | None


class ClusterFolder:
    """Issues certificates and signs the roster.

    It has one authority for the nodes and another for etcd, so that a node's own certificate opens
    none of etcd's ports.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        authority = path / AUTHORITY
        if not authority.is_dir():
            raise InputError(
                f"{path} has no {AUTHORITY}; give the folder that `umbel cluster init` wrote, "
                "on the machine where it ran"
            )
        try:
            self._nodes, self._etcd = (
                Authority(
                    read_bytes(authority / f"{stem}.crt", CREDENTIAL),
                    read_bytes(authority / f"{stem}.key", CREDENTIAL),
                )
                for stem in ("ca", "ledger-ca")
            )
        except (ValueError, TypeError):
            raise InputError(f"the keys in {authority} are damaged; restore them") from None
        self.signed_roster, self.roster = read_roster(authority / ROSTER, self._nodes.certificate)

    @classmethod
    def create(cls, path: Path, roster: Roster, external: ExternalEtcd | None) -> Self:
        """Write the folder of a new cluster, whole or not at all."""
        nodes, etcd = (Authority.new(f"Umbel {n} {roster.cluster}") for n in ("nodes", "ledger"))
        files = {
            "ca.crt": nodes.certificate,
            "ca.key": nodes.key,
            "ledger-ca.crt": etcd.certificate,
            "ledger-ca.key": etcd.key,
            ROSTER: _signed(roster, nodes, etcd).encode(),
        }
        with _new_folder(path):
            write_private(path / AUTHORITY, files)
            write_private(path / AUTHORITY / _VOTER, _voters_files(roster, external))
            if roster.ledger == "sqlite":
                (path / _SQLITE).touch(0o600)
            folder = cls(path)
            for member in roster.members:
                folder._write_node(member)
        return folder

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Iterator[Self]:
        """Open the folder under a lock, so that nobody else changes the roster meanwhile."""
        import fcntl

        with (cls(path).path / AUTHORITY / "ca.key").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield cls(path)

    def add(self, name: str, address: str | None, *, is_voter: bool) -> None:
        """Add a node to the roster, and write its folder."""
        roster = rules.with_member(self.roster, name, address, is_voter=is_voter)
        if (self.path / name).exists():
            raise InputError(f"{self.path / name} exists already; move it away first")
        self._store_roster(roster)
        self._write_node(roster.members[-1])

    def revoke(self, name: str, known: rules.KnownVoters) -> None:
        """Revoke a node."""
        self._store_roster(rules.without_member(self.roster, name, known))
        shutil.rmtree(self.renewed_files(name), ignore_errors=True)

    def renew(self, name: str) -> Member:
        """Give a node new keys, in `renewed_files` and in its own folder if that is still here.

        The roster is stored first, so that no signed roster exists which the authority lacks. If
        this is interrupted, the keys are lost, and another call makes new ones.
        """
        roster, files = rules.with_new_serial(self.roster, name), self.renewed_files(name)
        with writing(files):
            files.parent.mkdir(mode=0o700, exist_ok=True)
            if files.exists():
                shutil.rmtree(files)
        self._store_roster(roster)
        member = next(member for member in roster.members if member.name == name)
        identity = self._identity(member)
        write_private(files, identity)
        if (self.path / name / SETTINGS).exists():
            replace_private(self.path / name, identity)
        return member

    def renewed_files(self, name: str) -> Path:
        """The folder with nothing but the files that a node's last renewal has changed."""
        return self.path / _RENEWED / name

    def admin_credentials(self) -> Credentials:
        """Credentials of no member, which open only the RPCs that are `Access.ANYONE`."""
        return self._nodes.issue("messenger", 1 + secrets.randbits(64), ["messenger.umbel.invalid"])

    def sign(self, kind: type[_Signed], record: Record) -> _Signed:
        """Sign a record, so that every node can tell that it comes from this folder."""
        return kind.of(record, self._nodes)

    def update_folders(self) -> None:
        """Copy the present roster into the nodes' folders that are still here."""
        for name in self.roster.names:
            if (file := self.path / name / ROSTER).exists():
                write_atomically(file, [self.signed_roster.encode()])

    def _store_roster(self, roster: Roster) -> None:
        self.signed_roster = _signed(roster, self._nodes, self._etcd)
        self.roster = self.signed_roster.open(self._nodes.certificate)
        write_atomically(self.path / AUTHORITY / ROSTER, [self.signed_roster.encode()])

    def _write_node(self, member: Member) -> None:
        files = {SETTINGS: _settings({})}
        if member.is_voter:
            for_voters = (self.path / AUTHORITY / _VOTER).iterdir()
            files |= {file.name: read_bytes(file, CREDENTIAL) for file in for_voters}
        write_private(self.path / member.name, files | self._identity(member))

    def _identity(self, member: Member) -> dict[str, bytes]:
        """New keys and certificates for a node, and the roster that lists them."""
        # With its former names, it can be dialled by a node that has missed the renewal.
        names = [each.tls_name for each in (member, *member.former_selves)]
        own = self._nodes.issue(member.name, member.serial, names)
        files = {ROSTER: self.signed_roster.encode(), **dict(zip(NODE_FILES, own, strict=True))}
        if member.is_voter and member.address and self.roster.ledger == "etcd":
            hosts = dict.fromkeys([member.address.host, "127.0.0.1"])
            for_etcd = self._etcd.issue(member.name, member.serial, hosts)
            files |= zip(LEDGER_FILES, for_etcd, strict=True)
        return files


def _signed(roster: Roster, nodes: Authority, etcd: Authority) -> SignedRoster:
    revoked = etcd.revocation_list(m.serial for m in roster.shut_out if m.is_voter)
    return SignedRoster.of(roster.model_copy(update={"revocation_list": revoked.hex()}), nodes)


def _voters_files(roster: Roster, external: ExternalEtcd | None) -> dict[str, bytes]:
    """The files that every voter's folder gets, now or when the voter is added."""
    if external:
        files = dict(zip(LEDGER_FILES, external.credentials or (), strict=False))
        return files | {SETTINGS: _settings({"etcd_endpoints": list(external.endpoints)})}
    if roster.ledger == "sqlite":
        return {SETTINGS: _settings({"sqlite_file": f"../{_SQLITE}"})}
    return {SETTINGS: _settings({"etcd_program": "etcd"})}


def _settings(own: dict[str, object]) -> bytes:
    return tomli_w.dumps({"format": FORMAT_VERSION, "message_limit": "4GB", **own}).encode()


@contextmanager
def _new_folder(path: Path) -> Iterator[None]:
    """Require a new or empty folder, and empty it again if the block fails."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise FileExistsError
    except FileExistsError:
        raise InputError(f"{path} exists already; give a new or an empty folder") from None
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from None
    try:
        with writing(path):
            yield
    except BaseException:
        for entry in os.scandir(path):
            with suppress(OSError):
                (shutil.rmtree if entry.is_dir() else os.unlink)(entry.path)
        raise
