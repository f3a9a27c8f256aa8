"""A call's content and its reply as the documents that travel between nodes, compressed or not.

A compressed content names its scheme, so a node that only trains needs no `--compress` of its own.
"""

from pathlib import Path
from typing import NamedTuple

from flwr.app import Error, RecordDict

from umbel.cluster.rpc.protocol import MAX_FRAME_BYTES
from umbel.errors import DiskError
from umbel.flower.calls import Fault, damaged_fault
from umbel.flower.codec import wire
from umbel.flower.codec.compression.scheme import CallCompression, CompressionScheme
from umbel.flower.codec.compression.update import decompress_update
from umbel.flower.codec.compression.vectors import PayloadError
from umbel.flower.codec.content import size_of
from umbel.flower.codec.packing import Packed, pack, unpack
from umbel.runs.blobs import Document
from umbel.runtime.compression import CompressedContent


class CompressedSend(NamedTuple):
    """What the leader keeps of a compressed call, to decode its reply."""

    scheme: CompressionScheme
    content: Packed
    """In full precision."""


class SentContent(NamedTuple):
    """A snapshot of a message's content."""

    document: Document
    compressed: CompressedSend | None = None


def encode_content(content: RecordDict, compressed: CompressedContent | None) -> SentContent:
    """Encode a message's content, in its `compressed` form if it has one."""
    if not compressed:
        return SentContent(wire.encode(content))
    scheme, generation = compressed.compression
    tree = {"compress": str(scheme), "generation": generation}
    document = wire.encode(compressed.records)._replace(tree=tree)
    return SentContent(document, CompressedSend(scheme, pack(content)))


def compression_in(document: Document) -> CallCompression | None:
    """How the leader wants the reply to a content to be compressed."""
    if not (name := document.tree.get("compress")):
        return None
    return CallCompression(CompressionScheme.parse(name), int(document.tree["generation"]))


def read_reply(
    client: int, path: Path, sent: CompressedSend | None, store: wire.StoreBlobs
) -> tuple[RecordDict | Error | Fault, int | None]:
    """Return a reply in full precision, and its size on the wire if its call was compressed."""
    with path.open("rb") as file:
        try:
            document = Document.read(file, MAX_FRAME_BYTES)
            body = wire.decode(document, tuple if sent else store)
            if not sent or isinstance(body, Error):
                return body, None
            full = pack(decompress_update(body, unpack(sent.content), sent.scheme))
            return unpack(full, store(full.blobs)), size_of(body)
        except DiskError:
            raise
        except PayloadError as error:
            return damaged_fault(client, error), None
        except Exception:
            return Fault("error", f"client {client} sent a reply that is malformed"), None
