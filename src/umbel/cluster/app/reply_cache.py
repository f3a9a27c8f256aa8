"""The calls that a client has answered, so that it never gives two replies to one of them.

A new aggregator repeats the calls that its predecessor had not committed. A second noisy update for
one round would let the two be averaged, so the client sends the bytes that it sent before. The same
file names the client's present state, so that a reply and the state that counts it are one write.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import NamedTuple, Self

from umbel.cluster.rpc.protocol import CallRequest
from umbel.cluster.schema import Count, Record, Sha256
from umbel.cluster.state.manifest import source_digests
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import RunError
from umbel.files import RECORD, check_format, parse_json, read_bytes
from umbel.flower.app.project import Project
from umbel.runs.blobs import Blobs, Document
from umbel.runs.disk import sync_names, write_whole
from umbel.units import MB

FORMAT_VERSION = 1

# A successor runs the ServerApp from its top, so it repeats every call from outside a round.
_MAX_LASTING_REPLIES = 256
_MAX_LASTING_BYTES = 256 * MB
_MAX_NOT_KEPT = 1000
_RUN_CONFIG = "the run config"


class CallKey(NamedTuple):
    """Names a call under every aggregator. Message ids do not, since each begins them anew."""

    round: int
    """0 for a call from outside the rounds of `Strategy.start`."""
    message_type: str
    subject: str
    ordinal: int

    @classmethod
    def of(cls, order: CallRequest) -> "CallKey":
        """That of an order."""
        number = order.round if order.is_in_round else 0
        return cls(number, order.message_type, order.subject, order.ordinal)


class _Reply(Record):
    key: CallKey
    content: Sha256
    """The hash of the message that it answers."""
    code: dict[str, str]
    """The hashes of the run config, and of the app's files that the ClientApp had imported."""
    blob: Sha256
    size_bytes: Count


class _Index(Record):
    format: int = FORMAT_VERSION
    state: Sha256 | None = None
    round: Count = 0
    """The last with a reply. Those before it are committed."""
    replies: tuple[_Reply, ...] = ()
    not_kept: dict[str, Count] = {}  # noqa: RUF012 - pydantic copies it
    """For each subject outside the rounds, the last call whose reply has found no room."""
    full_since: Count | None = None
    """The epoch in which even `not_kept` ran out of room."""
    retried: Count = 0
    """The last epoch that began with --retry."""

    def seen_from(self, order: CallRequest) -> Self:
        """With --retry the app begins again, so what it has sent by itself before is void."""
        if not order.is_retry or order.epoch <= self.retried:
            return self
        replies = tuple(reply for reply in self.replies if reply.key.round)
        return type(self)(state=self.state, round=self.round, replies=replies, retried=order.epoch)

    def may_have_answered(self, key: CallKey, epoch: int) -> bool:
        """Whether a call that has no reply here may have had one."""
        if key.round:
            return key.round < self.round
        is_unrecorded = self.full_since is not None and epoch > self.full_since
        return is_unrecorded or key.ordinal <= self.not_kept.get(key.subject, 0)

    def noting(self, key: CallKey, epoch: int) -> dict[str, object]:
        """The fields that record a call whose reply is not kept."""
        if key.subject in self.not_kept or len(self.not_kept) < _MAX_NOT_KEPT:
            last = max(key.ordinal, self.not_kept.get(key.subject, 0))
            return {"not_kept": self.not_kept | {key.subject: last}}
        return {"full_since": self.full_since or epoch}


class ReplyCache:
    """`states/answered.json` and `replies/` in a node's folder."""

    def __init__(self, home: NodeRunFolder, project: Project) -> None:
        self._path = home.states / "answered.json"
        self._blobs = Blobs(home.replies)
        self._project = project
        config = json.dumps(project.run_config, sort_keys=True).encode()
        self._code = source_digests(project) | {
            _RUN_CONFIG: hashlib.sha256(config).hexdigest()[:16]
        }
        self._index: _Index | None = None

    def state_for(self, order: CallRequest) -> str | None:
        """The name of the state with which a call begins: that which the last reply has left."""
        return index.state if (index := self._read()) else order.state

    def earlier_reply(self, order: CallRequest, content: str) -> Path | None:
        """The reply that this call has had, or None if it is to be computed.

        Raises:
            RunError: It has had one, which cannot be given again.
        """
        index, key = (self._read() or _Index()).seen_from(order), CallKey.of(order)
        if reply := next((reply for reply in index.replies if reply.key == key), None):
            if not reply.code.items() <= self._code.items():  # the user has mended the ClientApp
                return None
            if reply.content == content and self._blobs.is_intact(reply.blob):
                return self._blobs.path(reply.blob)
            problem = "with other content" if reply.content != content else "and lost the reply"
        elif index.may_have_answered(key, order.epoch):
            problem = "and no longer has the reply"
        else:
            return None
        if order.is_retry:
            return None
        raise RunError(
            f"it has answered this call before {problem}; a second reply could give its data away"
        )

    def add(self, order: CallRequest, content: str, reply: Document, state: str | None) -> None:
        """Sync a reply, and make `state` the present one. Only then may the reply leave."""
        index, key = (self._read() or _Index()).seen_from(order), CallKey.of(order)
        kept = [r for r in index.replies if r.key != key and not 0 < r.key.round < key.round]
        lasting = [r.size_bytes for r in kept if not r.key.round]
        size_bytes = sum(map(len, reply.parts))
        changes: dict[str, object] = {"state": state, "round": max(index.round, key.round)}
        has_room = (
            len(lasting) < _MAX_LASTING_REPLIES and sum(lasting) + size_bytes <= _MAX_LASTING_BYTES
        )
        if key.round or has_room:
            blob, code = self._blobs.put(reply), self._imported_code()
            kept.append(
                _Reply(key=key, content=content, code=code, blob=blob, size_bytes=size_bytes)
            )
        else:
            changes |= index.noting(key, order.epoch)
        index = index.model_copy(update=changes | {"replies": tuple(kept)})
        write_whole(self._path, [index.encode()])
        sync_names(self._path.parent)
        self._index = index
        self._blobs.keep_only({kept_reply.blob for kept_reply in kept})

    def _read(self) -> _Index | None:
        if not self._index and self._path.exists():
            try:
                fields = parse_json(read_bytes(self._path, RECORD))
                check_format(fields["format"], FORMAT_VERSION, self._path)
                self._index = _Index.model_validate(fields)
            except (ValueError, KeyError, TypeError):
                raise RunError(damaged_state(self._path.parent)) from None
        return self._index

    def _imported_code(self) -> dict[str, str]:
        modules = (module for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
        files = {str(vars(module).get("__file__")) for module in modules}
        return {
            name: digest
            for name, digest in self._code.items()
            if name == _RUN_CONFIG or f"{self._project.directory}/{name}" in files
        }


def damaged_state(directory: Path) -> str:
    """Why a client does not answer. An empty state would reset a privacy accountant unasked."""
    return (
        f"its Context.state is damaged on its disk; to go on with an empty one, stop the node, "
        f"delete {directory}, and start it again"
    )
