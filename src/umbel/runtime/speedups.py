"""Finds out whether an app would accept `--compress`, so that a report suggests it only then."""

from flwr.app import Message

from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.flower.patches.internals import new_message
from umbel.rounds.speedups import passes
from umbel.runtime.compression import MessageCompressor


class CompressionCheck:
    """Tries to compress the first message of each type that trains, and discards the result."""

    def __init__(self) -> None:
        self._is_accepted: dict[str, bool] = {}

    def accepts(self, message: Message) -> bool:
        """Whether this message to train, and all before it, could have been compressed."""
        if (message_type := message.metadata.message_type) not in self._is_accepted:
            copy = new_message(message.metadata, message.content)  # which gets another size
            self._is_accepted[message_type] = passes(
                lambda quiet: MessageCompressor(CompressionScheme(bits=4), quiet).compress([copy])
            )
        return all(self._is_accepted.values())
