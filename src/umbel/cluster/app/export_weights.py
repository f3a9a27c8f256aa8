"""Takes the weights out of a checkpoint. It needs Flower, so a node runs it as a process."""

import os

from umbel.flower.codec.state import StateCodec
from umbel.flower.codec.weights import to_safetensors
from umbel.runs.blobs import Document


def main(checkpoint_fd: int, weights_fd: int) -> None:
    """Read a blob from one descriptor, and write safetensors to the other."""
    with os.fdopen(checkpoint_fd, "rb") as checkpoint, os.fdopen(weights_fd, "wb") as weights:
        weights.write(to_safetensors(StateCodec.pick(Document.read(checkpoint), "arrays")))
