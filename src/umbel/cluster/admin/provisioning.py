"""Founds a cluster, and changes who is in it."""

import asyncio
import secrets
import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from umbel.cluster.membership import rules
from umbel.cluster.membership.certificates import Credentials
from umbel.cluster.membership.cluster_folder import ClusterFolder, ExternalEtcd
from umbel.cluster.membership.node_folder import read_endpoints
from umbel.cluster.membership.roster import Member, Roster
from umbel.cluster.results import ClusterNode, RosterChange
from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.protocol import ROSTER, VOTERS, EmptyMessage, Request, Response, RpcMethod
from umbel.cluster.tasks import run_blocking
from umbel.errors import InputError
from umbel.files import CREDENTIAL, read_bytes
from umbel.units import parse_choice, parse_seconds

_LEDGERS = ("etcd", "sqlite")
_LEASES_SECONDS = (2, 600)  # etcd grants none shorter


def found(
    directory: Path,
    nodes: rules.Nodes,
    ledger: str,
    voters: int | None,
    lease: float | str,
    external: ExternalEtcd | None,
) -> tuple[ClusterNode, ...]:
    """Write the folders of a new cluster."""
    ledger = parse_choice(ledger, "--ledger", _LEDGERS)
    if external and ledger == "sqlite":
        raise InputError("--etcd has no use with --ledger sqlite; leave out one of them")
    if not _LEASES_SECONDS[0] <= (seconds := parse_seconds(lease, "--lease")) <= _LEASES_SECONDS[1]:
        raise InputError(f'--lease is "{lease}"; give a time from 2s to 10min')
    roster = Roster(
        cluster=secrets.token_hex(8),
        version=1,
        ledger="external" if external else "sqlite" if ledger == "sqlite" else "etcd",
        lease_seconds=seconds,
        members=rules.founding_members(nodes, voters),
    )
    ClusterFolder.found(directory, rules.check(roster), external)
    return tuple(_describe(member, directory) for member in roster.members)


def read_external(
    endpoints: str | Sequence[str] | None, files: Sequence[Path | None]
) -> ExternalEtcd | None:
    """Check what was given of the user's own etcd: its authority, a certificate and its key."""
    flags = "--etcd-ca, --etcd-cert and --etcd-key"
    urls = read_endpoints(endpoints, "--etcd") if endpoints else ()
    if not any(url.startswith("https") for url in urls):
        if any(files):
            raise InputError(f"{flags} have no use without --etcd https://HOST:PORT")
        return ExternalEtcd(urls, None) if urls else None
    authority, certificate, key = files
    if not (authority and certificate and key):
        raise InputError(f"--etcd needs {flags}, for mutual TLS")
    credentials = Credentials(*(read_bytes(f, CREDENTIAL) for f in (authority, certificate, key)))
    try:
        ssl.create_default_context(cafile=authority).load_cert_chain(certificate, key, "")
    except OSError as error:
        raise InputError(
            f"{flags} must be PEM files that belong together, with no password: {error.strerror}"
        ) from None
    return ExternalEtcd(urls, credentials)


def add(directory: Path, name: str, address: str | None, *, is_voter: bool) -> RosterChange:
    """Write one more folder. If no voter is told now, the node tells them when it starts."""
    with ClusterFolder.open(directory) as office:
        office.add(name, address, is_voter=is_voter)
        return _announce(office, office.roster.members[-1])


def revoke(directory: Path, name: str) -> RosterChange:
    """Shut a node out. For one that is revoked already, the voters are only told again."""
    with ClusterFolder.open(directory) as office:
        if office.roster.named(name) or name not in office.roster.names:
            office.revoke(name, _counted_voters(office, name))
        return _announce(office, [m for m in office.roster.revoked if m.name == name][-1])


def _counted_voters(office: ClusterFolder, doubtful: str) -> set[int]:
    """Those that are known to have run. If the ledger cannot say, `doubtful` may have too."""
    answers = _ask_all(office, office.roster.voters, VOTERS, EmptyMessage()).values()
    counted = {serial for answer in answers for serial in answer.counted}
    doubtful = "" if any(answer.is_certain for answer in answers) else doubtful
    return counted | {v.serial for v in office.roster.voters if v.is_founder or v.name == doubtful}


def _ask_all(
    office: ClusterFolder,
    voters: Sequence[Member],
    method: RpcMethod[Request, Response],
    request: Request,
) -> dict[str, Response]:
    credentials, answers = office.messenger(), {}

    async def ask(voter: Member) -> None:
        peer = Peer(voter, credentials)
        with suppress(PeerError):
            answers[voter.name] = await peer.ask(method, request, office.roster.silence_seconds)
        await peer.hang_up()

    async def ask_all() -> None:
        await asyncio.gather(*map(ask, voters))

    run_blocking(ask_all())
    return answers


def _announce(office: ClusterFolder, member: Member) -> RosterChange:
    voters = [voter for voter in office.roster.voters if voter != member]
    told = _ask_all(office, voters, ROSTER, office.signed_roster)
    office.update_folders()
    return RosterChange(
        node=_describe(member, office.path),
        told=tuple(voter.name for voter in voters if voter.name in told),
        unreached=tuple(voter.name for voter in voters if voter.name not in told),
    )


def _describe(member: Member, directory: Path) -> ClusterNode:
    return ClusterNode(
        name=member.name,
        partition=member.partition,
        is_voter=member.is_voter,
        address=member.address and str(member.address),
        folder=directory / member.name,
    )
