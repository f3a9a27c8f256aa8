"""Builds and changes rosters, and refuses those that could not work. Nothing here uses a file."""

import itertools
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from umbel.cluster.membership.addresses import Address, read_address, read_name
from umbel.cluster.membership.roster import Member, Roster, majority_of
from umbel.cluster.schema import MAX_NODES
from umbel.errors import InputError
from umbel.spelling import suggest
from umbel.units import format_count, format_some, whole_number

Nodes = Mapping[str, str | None] | Iterable[tuple[str, str | None]]

_USUAL_VOTERS = (1, 3, 5)
_MAX_VOTERS = 7


class KnownVoters(NamedTuple):
    """What is known of the voters, each of which is given by its first serial."""

    counted: Collection[int]
    """Those that have run, and so count toward a majority."""
    live: Collection[int]
    """Those that are running now."""


def founding_members(nodes: Nodes, voters: int | None) -> tuple[Member, ...]:
    """The members of a new cluster. The first 1, 3 or 5 with an address vote, or else `voters`."""
    pairs = [
        _parse_node(*pair) for pair in (nodes.items() if isinstance(nodes, Mapping) else nodes)
    ]
    reachable = [name for name, address in pairs if address]
    if not reachable:
        raise InputError("no node has an address; give at least one --node NAME=HOST:PORT")
    if voters is None:
        voters = max(count for count in _USUAL_VOTERS if count <= len(reachable))
    elif whole_number(voters, "--voters", maximum=_MAX_VOTERS) > len(reachable):
        raise InputError(
            f"--voters is {voters}, but an address is given for only "
            f"{format_count(len(reachable), 'node')}; a voter needs one"
        )
    chosen = reachable[:voters]
    return tuple(
        _new_member(name, partition, address, is_voter=name in chosen, is_founder=name in chosen)
        for partition, (name, address) in enumerate(pairs)
    )


def with_member(roster: Roster, name: str, address: str | None, *, is_voter: bool) -> Roster:
    """The roster with one more node at its end. A name that was revoked gets its partition back."""
    name, parsed = _parse_node(name, address)
    if is_voter and not parsed:
        raise InputError(f"a voter needs an address; write --node {name}=HOST:PORT")
    for other in roster.members:
        if other.name == name or (parsed and other.address == parsed):
            clash = "name" if other.name == name else "address"
            raise InputError(
                f'the node "{other.name}" has that {clash} already; give another, or to replace '
                f"its device, first run `umbel cluster revoke DIR {other.name}`"
            )
    partition = roster.names.index(name) if name in roster.names else len(roster.names)
    member = _new_member(name, partition, parsed, is_voter=is_voter, is_founder=False)
    return _next_version(roster, (*roster.members, member), roster.revoked)


def with_new_serial(roster: Roster, name: str) -> Roster:
    """The roster in which a node has a new certificate, and is otherwise the same."""
    old = _member_named(roster, name)
    changes = {"serial": _new_serial(), "former_serials": (*old.former_serials, old.serial)}
    members = tuple(old.model_copy(update=changes) if m == old else m for m in roster.members)
    return _next_version(roster, members, roster.revoked)


def without_member(roster: Roster, name: str, known: KnownVoters) -> Roster:
    """The roster with a node revoked.

    The remaining voters must be a majority of those that count, or they could never agree that the
    node is gone. Nor may a running voter go if the others that run are too few.
    """
    member = _member_named(roster, name)
    voters = [voter.name for voter in roster.voters if voter.first_serial in known.counted]
    live = [v.name for v in roster.voters if v.name in voters and v.first_serial in known.live]
    if name in voters and len(voters) - 1 < majority_of(len(voters)):
        raise InputError(
            f"without {name}, the other voters that are known to have run would not be a majority; "
            f"while {' and '.join(voters)} {'runs' if len(voters) == 1 else 'run'}, add one more "
            "with `umbel cluster add --voter`, and start it"
        )
    if name in live and len(live) - 1 < majority_of(len(voters)):
        down = format_some([voter for voter in voters if voter not in live], _MAX_VOTERS)
        raise InputError(
            f"without {name}, the voters that are running would not be a majority; first start "
            f"{down}, or replace what is dead with `umbel cluster revoke` and `add --voter`"
        )
    others = tuple(other for other in roster.members if other != member)
    return _next_version(roster, others, (*roster.revoked, member))


def check(roster: Roster) -> Roster:
    """Refuse a roster whose nodes could not all run, or could not reach each other."""
    if len(roster.names) > MAX_NODES or len(roster.voters) > _MAX_VOTERS:
        raise InputError(f"a cluster has at most {MAX_NODES} nodes, and {_MAX_VOTERS} voters")
    for one, other in itertools.combinations(roster.members, 2):
        if one.name.lower() == other.name.lower():
            raise InputError(f'there is a node "{one.name}" already; give each a name of its own')
        if shared := _ports(one, roster) & _ports(other, roster):
            hint = ""
            if one.address != other.address:
                hint = "; a voter also takes the two ports after its own"
            raise InputError(f"{one.name} and {other.name} would both use {min(shared)}{hint}")
    _check_reachable(roster.voters, is_one_machine=roster.ledger == "sqlite")
    return roster


def _check_reachable(voters: Sequence[Member], *, is_one_machine: bool) -> None:
    places = {
        "loopback" if voter.address.is_loopback else voter.address.host: voter.name
        for voter in voters
        if voter.address
    }
    if len(places) > 1 and "loopback" in places:
        raise InputError(
            f"{places['loopback']} has a loopback address, which the other voters cannot reach; "
            "give the address by which they know its machine"
        )
    if len(places) > 1 and is_one_machine:
        raise InputError("with --ledger sqlite, the voters must be on one machine; use etcd")


def _ports(member: Member, roster: Roster) -> set[Address]:
    if not (address := member.address):
        return set()
    address = Address(str(address.ip or address.host), address.port)
    return {address.plus(n) for n in range(3 if member.is_voter and roster.ledger == "etcd" else 1)}


def _parse_node(name: str, text: str | None) -> tuple[str, Address | None]:
    read_name(name, "a node's name")
    address = None if text is None else read_address(text, f"the address of {name}")
    if address and address.ip and address.ip.is_unspecified:
        raise InputError(f"the address of {name} is {address}; give one that the others can dial")
    return name, address


def _new_member(
    name: str, partition: int, address: Address | None, *, is_voter: bool, is_founder: bool
) -> Member:
    return Member(
        name=name,
        partition=partition,
        serial=_new_serial(),
        address=address,
        is_voter=is_voter,
        is_founder=is_founder,
    )


def _new_serial() -> int:
    return 1 + secrets.randbits(52)  # small enough to be exact in any JSON reader


def _member_named(roster: Roster, name: str) -> Member:
    if member := roster.named(name):
        return member
    if name in roster.names:
        raise InputError(f"{name} has been revoked; `umbel cluster add` brings it back")
    names = [member.name for member in roster.members]
    raise InputError(f'the cluster has no node "{name}"; {suggest(name, names, "it has")}')


def _next_version(
    roster: Roster, members: tuple[Member, ...], revoked: tuple[Member, ...]
) -> Roster:
    changes = {"version": roster.version + 1, "members": members, "revoked": revoked}
    return check(roster.model_copy(update=changes))
