"""A running node's connections to the other nodes."""

from collections.abc import Collection

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.peer import Peer


class PeerPool:
    """Keeps one `Peer` for each member: `peers[member]`."""

    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._peers: dict[int, Peer] = {}

    def __getitem__(self, member: Member) -> Peer:
        if member.serial not in self._peers:
            # A node dials itself directly, since a router may not loop its public address back.
            listen = self._folder.listen if member == self._folder.me else None
            at = listen and listen.from_this_machine()
            self._peers[member.serial] = Peer(member, self._folder.credentials, at)
        return self._peers[member.serial]

    async def hang_up(self, members: Collection[Member] | None = None) -> None:
        """Close the connections to `members`, or to all nodes."""
        for peer in list(self._peers.values()):
            if members is None or peer.member in members:
                await peer.hang_up()
