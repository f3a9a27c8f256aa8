"""Keeps a new aggregator from sending a second version of what the app sends by itself.

Umbel's loop commits the messages that it sends. Those of the legacy server, of a loop of the app's
own, or of a strategy that uses the Grid itself, are made again by the app's code after a failover.
So their hashes are committed before they go out, and a successor must send the same, or stop.
"""

from collections.abc import Collection

from umbel.errors import RunError

_MAX_DIGESTS = 1000  # the ledger holds only small records
_DIGITS = 16
_AND_MORE = "..."


class OwnSends:
    """`digests` are those that an earlier aggregator has committed."""

    def __init__(self, digests: Collection[str] = ()) -> None:
        self.digests = tuple(digests)
        self._unrepeated = set(digests)

    def add(self, contents: Collection[str]) -> bool:
        """Take in the hashes of one send, and say whether `digests` must be committed first."""
        sent = {content[:_DIGITS] for content in contents}
        new = sorted(sent.difference(self.digests))
        self._unrepeated -= sent
        if new and self._unrepeated:
            raise RunError(
                "the aggregator was lost, and the app cannot go on from where it was: outside "
                "Strategy.start it has no checkpoint, and run again, it sends other messages than "
                "before. Clients would answer the same rounds twice, which could give their data "
                "away; --retry allows that, and sends those messages anew"
            )
        if not new or _AND_MORE in self.digests:
            return False
        self.digests += tuple(new) if len(self.digests) + len(new) <= _MAX_DIGESTS else (_AND_MORE,)
        return True

    def caught_up(self) -> None:
        """Hear that the run is further than any earlier aggregator had come."""
        self._unrepeated.clear()
