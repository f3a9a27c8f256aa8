"""A Grid wrapper that measures how long each reply took."""

import math
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

_MIN_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 3.0  # Flower's polling interval
_PRECISION = 0.02  # the polling interval, as a share of the time waited so far


class TimingGrid:
    """Times replies on the server's clock, because a node's clock may be far off.

    Flower polls for replies only every three seconds, so this class polls by itself.
    """

    def __init__(self, grid: Grid) -> None:
        self.seconds: dict[int, float] = {}
        """Each node's time to answer the last messages, or the time waited if it did not."""
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Send messages, and wait for their replies until the timeout."""
        batch, began = list(messages), time.monotonic()
        awaited = set(self._grid.push_messages(batch)) if batch else set()
        replies: list[Message] = []
        self.seconds = {}
        waited = 0.0
        while awaited and waited < (math.inf if timeout is None else timeout):
            time.sleep(min(max(_PRECISION * waited, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS))
            arrived = list(self._grid.pull_messages(awaited))
            waited = time.monotonic() - began
            awaited -= {reply.metadata.reply_to_message_id for reply in arrived}
            self.seconds |= {reply.metadata.src_node_id: waited for reply in arrived}
            replies += arrived
        self.seconds = {message.metadata.dst_node_id: waited for message in batch} | self.seconds
        return replies


Grid.register(TimingGrid)
