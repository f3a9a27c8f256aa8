"""Calls of etcd's own cluster API: adding and removing members, and moving the Raft leader."""

from typing import Any

from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.membership.roster import Member, Roster

PeerUrls = dict[str, str]
"""The name of each member of etcd, and the URL at which the other members reach it."""
HAS_RUN = "this voter has been a member of etcd before"


def member_name(voter: Member) -> str:
    """A voter's name in etcd. One that is added again is new to etcd, and a renewed one is not."""
    return f"{voter.name}-{voter.first_serial:x}"


def peer_url(voter: Member) -> str:
    """The URL at which the other members reach a voter's etcd."""
    return f"https://{voter.address and voter.address.plus(2)}"


async def admit(etcd: EtcdStore, newcomer: Member, roster: Roster) -> PeerUrls:
    """Add a voter as a learner, which cannot cost the others their majority. Lists all members."""
    await _remove_revoked(etcd, roster)
    members = await _members(etcd)
    if any(member.get("name") == member_name(newcomer) for member in members):
        raise UnavailableError(HAS_RUN)  # it may have voted, and has forgotten that
    if not any(peer_url(newcomer) in member["peerURLs"] for member in members):
        await etcd.call("cluster/member/add", {"peerURLs": [peer_url(newcomer)], "isLearner": True})
    names = {peer_url(voter): member_name(voter) for voter in roster.voters}
    urls = {member["peerURLs"][0]: member.get("name") for member in await _members(etcd)}
    return {name or names.get(url, "unknown"): url for url, name in urls.items()}


async def reconcile(etcd: EtcdStore, roster: Roster) -> bool:
    """Remove revoked members and promote learners. Returns whether every voter is a member."""
    await _remove_revoked(etcd, roster)
    members = await _members(etcd)
    for learner in (member for member in members if member.get("isLearner")):
        # etcd refuses this until the learner has caught up.
        await etcd.call("cluster/member/promote", {"ID": learner["ID"]})
    present = {member["peerURLs"][0] for member in members}
    return all(peer_url(voter) in present for voter in roster.voters)


async def raft_leader(etcd: EtcdStore, roster: Roster) -> Member | None:
    """The voter whose etcd is the Raft leader, as far as the local etcd knows."""
    leader = (await etcd.call("maintenance/status", {}) or {}).get("leader")
    urls = [member["peerURLs"][0] for member in await _members(etcd) if member["ID"] == leader]
    return next((voter for voter in roster.voters if peer_url(voter) in urls), None)


async def transfer_raft_leader(etcd: EtcdStore, successor: Member) -> None:
    """Have the local etcd, which must be the Raft leader, pass that on to another voter's."""
    for member in await _members(etcd):
        if peer_url(successor) in member["peerURLs"]:
            await etcd.call("maintenance/transfer-leadership", {"targetID": member["ID"]})


async def _remove_revoked(etcd: EtcdStore, roster: Roster) -> None:
    """A member that the roster does not know at all is left alone, since the roster may be old."""
    revoked = [member for member in roster.revoked if member.is_voter]
    urls = {peer_url(m) for m in revoked} - {peer_url(voter) for voter in roster.voters}
    for member in await _members(etcd) if revoked else ():
        name = member.get("name")  # only a member that has never started has none
        if name in map(member_name, revoked) if name else member["peerURLs"][0] in urls:
            await etcd.call("cluster/member/remove", {"ID": member["ID"]})


async def _members(etcd: EtcdStore) -> list[Any]:
    if not (answer := await etcd.call("cluster/member/list", {})):
        raise UnavailableError("etcd does not list its members")
    return list(answer["members"])
