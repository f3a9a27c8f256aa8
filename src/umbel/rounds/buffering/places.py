"""Finds out how many clients a strategy wants to train at once, and who is to fill a free place.

A message is never readdressed. So where the strategy samples, it is given the idle clients that the
selector ranks first, and a few more than it has asked for if the round may need them. Each free
place then takes the next of those messages.
"""

import random
from collections.abc import Callable, Collection, Sequence

from flwr.serverapp import Grid

from umbel.flower.app.identity import client_of, node_of
from umbel.flower.patches.sampling import Sample
from umbel.rounds.buffering.calls import Draft

Rank = Callable[[list[int], int], list[int]]
"""Takes the online clients and how many train at once, and ranks those that may be chosen."""

_CALLS_PER_UPDATE = 3  # so that a round can fill the places of calls that fail


class Waitlist:
    """Answers the strategy's sampling in one round, and orders the messages that come of it.

    Args:
        number: The round.
        size: How many updates make a round.
        rank: The selector. It leaves out the clients that are training.
        training: The clients that are training.
        evaluating: The clients that are left out of a sample, since they are evaluating.
        passed_over: The clients that have missed a turn for that reason. This keeps it up to date,
            and puts them first, or the slowest devices would hardly ever train.
    """

    def __init__(
        self,
        number: int,
        size: int,
        rank: Rank,
        training: Collection[int],
        evaluating: Collection[int],
        passed_over: set[int],
    ) -> None:
        self._number, self._size, self._rank = number, size, rank
        self._training, self._evaluating, self._passed_over = training, evaluating, passed_over
        self._asked = self._extra = 0
        self._ranks: dict[int, int] = {}
        self._unwanted: set[int] = set()

    def sample(self, grid: Grid, _min_nodes: int, count: int) -> Sample:
        """Answer a call of Flower's sampling."""
        nodes = list(grid.get_node_ids())
        online = [client_of(node) for node in nodes]
        ranked = self._rank(online, count)
        self._passed_over.update(c for c in ranked[: self._size] if c in self._evaluating)
        idle = [client for client in ranked if client not in self._evaluating]
        idle.sort(key=lambda client: client not in self._passed_over)
        free = max(0, count - len(self._training))
        chosen = idle[: max(count, free + _CALLS_PER_UPDATE * self._size) if count else 0]
        self._ranks = {client: rank for rank, client in enumerate(chosen)} | self._ranks
        others = [client for client in online if client not in self._ranks]
        padding = others[: max(0, count - len(chosen))]  # a strategy counts on its number
        self._unwanted.update(padding)
        self._asked += count
        self._extra += max(0, len(chosen) - count)
        sample = [node_of(client) for client in chosen + padding]
        # A strategy may go by the position, as to give the first half another config.
        random.Random(self._number).shuffle(sample)
        return sample, nodes

    def places(self, drafts: Sequence[Draft]) -> int:
        """How many clients the strategy wants to train at once, given the messages it has made."""
        return max(len(drafts) - self._extra, min(self._asked, len(drafts)))

    def queue(self, drafts: Sequence[Draft]) -> list[Draft]:
        """The messages that may be sent in this round, in the order in which they fill places."""
        left_out = {*self._unwanted, *self._training}
        if self._ranks:  # else the strategy has picked them, and nobody could take their turn
            left_out.update(self._evaluating)
        wanted = [draft for draft in drafts if draft.client not in left_out]
        if not self._ranks:  # a strategy that picks by itself may always list its clients alike
            random.Random(self._number).shuffle(wanted)
        return sorted(wanted, key=lambda draft: self._ranks.get(draft.client, -1))
