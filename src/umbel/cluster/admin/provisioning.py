"""Creates a cluster, and adds, revokes and renews its nodes."""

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
from umbel.cluster.results import ClusterNode, Renewal, RosterChange
from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.protocol import ROSTER, VOTERS, EmptyMessage, Request, Response, RpcMethod
from umbel.cluster.tasks import run_blocking
from umbel.errors import InputError
from umbel.files import CREDENTIAL, read_bytes
from umbel.units import parse_choice, parse_seconds

_LEDGERS = ("etcd", "sqlite")
_LEASE_RANGE_SECONDS = (2, 600)  # etcd grants no shorter lease


def create(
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
    if (
        not _LEASE_RANGE_SECONDS[0]
        <= (seconds := parse_seconds(lease, "--lease"))
        <= _LEASE_RANGE_SECONDS[1]
    ):
        raise InputError(f'--lease is "{lease}"; give a time from 2s to 10min')
    roster = Roster(
        cluster=secrets.token_hex(8),
        version=1,
        ledger="external" if external else "sqlite" if ledger == "sqlite" else "etcd",
        lease_seconds=seconds,
        members=rules.founding_members(nodes, voters),
    )
    ClusterFolder.create(directory, rules.check(roster), external)
    return tuple(_describe(member, directory) for member in roster.members)


def read_external(
    endpoints: str | Sequence[str] | None, files: Sequence[Path | None]
) -> ExternalEtcd | None:
    """Check the flags for the user's own etcd. `files` are its CA, a certificate and a key."""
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
    """Add a node. If no voter can be told now, the node itself tells them when it starts."""
    with ClusterFolder.locked(directory) as cluster:
        cluster.add(name, address, is_voter=is_voter)
        return _announce(cluster, cluster.roster.members[-1])


def revoke(directory: Path, name: str) -> RosterChange:
    """Revoke a node. If it is revoked already, only tell the voters again."""
    with ClusterFolder.locked(directory) as cluster:
        if cluster.roster.named(name) or name not in cluster.roster.names:
            cluster.revoke(name, _known_voters(cluster, name))
        return _announce(cluster, [m for m in cluster.roster.revoked if m.name == name][-1])


def renew(directory: Path, name: str) -> Renewal:
    """Give a node new keys. If no voter can be told now, the node tells them when it starts."""
    with ClusterFolder.locked(directory) as cluster:
        member = cluster.renew(name)
        change = _announce(cluster, member)
        told, unreached = change.told, change.unreached
        if member.is_voter:  # it runs with an old key, and may be the only voter
            is_told = _ask_all(cluster, member.former_selves, ROSTER, cluster.signed_roster)
            told, unreached = ((*told, name), unreached) if is_told else (told, (*unreached, name))
        files = cluster.renewed_files(name)
        return Renewal(node=change.node, told=told, unreached=unreached, files=files)


def _known_voters(cluster: ClusterFolder, suspect: str) -> rules.KnownVoters:
    """Ask the voters which of them count and run. If none is sure, `suspect` counts too."""
    voters = cluster.roster.voters
    answers = _ask_all(cluster, voters, VOTERS, EmptyMessage()).values()
    suspect = "" if any(answer.is_certain for answer in answers) else suspect
    counted = {serial for answer in answers for serial in answer.counted}
    counted |= {v.first_serial for v in voters if v.is_founder or v.name == suspect}
    return rules.KnownVoters(counted, {serial for answer in answers for serial in answer.live})


def _ask_all(
    cluster: ClusterFolder,
    voters: Sequence[Member],
    method: RpcMethod[Request, Response],
    request: Request,
) -> dict[str, Response]:
    """Send a request to each voter, and return the responses of those that answer."""
    credentials, answers = cluster.admin_credentials(), {}

    async def ask(voter: Member) -> None:
        peer = Peer(voter, credentials)
        with suppress(PeerError):
            answers[voter.name] = await peer.ask(method, request, cluster.roster.silence_seconds)
        await peer.hang_up()

    async def ask_all() -> None:
        await asyncio.gather(*map(ask, voters))

    run_blocking(ask_all())
    return answers


def _announce(cluster: ClusterFolder, member: Member) -> RosterChange:
    """Send the changed roster to the voters, and copy it into the nodes' folders here."""
    voters = [voter for voter in cluster.roster.voters if voter != member]
    told = _ask_all(cluster, voters, ROSTER, cluster.signed_roster)
    cluster.update_folders()
    return RosterChange(
        node=_describe(member, cluster.path),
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
