"""Remembers the calls that a client has answered, so that it never gives two replies to one.

A new leader repeats the calls that its predecessor had not committed. If a client adds noise for
privacy, two replies for one round could be averaged to weaken it, so the client resends the bytes
that it sent before. The same file names the client's present state, so that a reply and the state
that accounts for it are stored in one write.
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
from umbel.files import RECORD, read_bytes
from umbel.flower.app.project import Project
from umbel.formats import check_format, parse_json
from umbel.runs.blobs import Blobs, Document
from umbel.runs.disk import sync_directory, write_atomically
from umbel.units import MB

FORMAT_VERSION = 1

# A new leader runs the ServerApp from its start, and so repeats every call from outside a round.
# Those replies are kept for the whole run, up to these limits.
_MAX_LASTING_REPLIES = 256
_MAX_LASTING_BYTES = 256 * MB
_MAX_NOT_KEPT = 1000
_RUN_CONFIG = "the run config"


class CallKey(NamedTuple):
    """Identifies a call across leaders. Message ids cannot, since each leader starts them anew."""

    round: int
    """0 for a call from outside the rounds of `Strategy.start`."""
    message_type: str
    subject: str
    ordinal: int

    @classmethod
    def of(cls, request: CallRequest) -> "CallKey":
        """The key of the call that a request asks for."""
        number = request.round if request.is_in_round else 0
        return cls(number, request.message_type, request.subject, request.ordinal)

    def outdates(self, other: "CallKey") -> bool:
        """Whether this call shows that the reply to an earlier round's has been committed.

        Under `--buffer`, the last checkpoint may still have that call in flight when the app sends
        a message by itself, or when training follows an evaluation, which has the ordinal 0.
        """
        may_be_in_flight = not other.subject and (self.subject or self.ordinal > other.ordinal == 0)
        return 0 < other.round < self.round and not may_be_in_flight


class _CachedReply(Record):
    key: CallKey
    content: Sha256
    """The hash of the message that this reply answers."""
    code: dict[str, str]
    """The hashes of the run config, and of the app's files that the ClientApp had imported."""
    blob: Sha256
    size_bytes: Count


class _ReplyIndex(Record):
    format: int = FORMAT_VERSION
    state: Sha256 | None = None
    round: Count = 0
    """The last round with a reply. The rounds before it are committed."""
    replies: tuple[_CachedReply, ...] = ()
    not_kept: dict[str, Count] = {}  # noqa: RUF012 - pydantic copies it
    """For each subject outside the rounds, the last ordinal whose reply was not kept."""
    full_since: Count | None = None
    """The epoch in which even `not_kept` ran out of room."""
    retried: Count = 0
    """The last epoch that began with --retry."""

    def after_retry(self, request: CallRequest) -> Self:
        """Forget the calls outside the rounds if the request says that --retry has voided them."""
        if not request.is_retry or request.epoch <= self.retried:
            return self
        replies = tuple(reply for reply in self.replies if reply.key.round)
        return type(self)(
            state=self.state, round=self.round, replies=replies, retried=request.epoch
        )

    def may_have_answered(self, key: CallKey, epoch: int) -> bool:
        """Whether a call that has no reply in the cache may still have been answered."""
        if key.round:
            return key.round < self.round
        is_unrecorded = self.full_since is not None and epoch > self.full_since
        return is_unrecorded or key.ordinal <= self.not_kept.get(key.subject, 0)

    def fields_for_unkept(self, key: CallKey, epoch: int) -> dict[str, object]:
        """The changes that record an answered call whose reply is not kept."""
        if key.subject in self.not_kept or len(self.not_kept) < _MAX_NOT_KEPT:
            last = max(key.ordinal, self.not_kept.get(key.subject, 0))
            return {"not_kept": self.not_kept | {key.subject: last}}
        return {"full_since": self.full_since or epoch}


class ReplyCache:
    """Keeps `states/answered.json` and `replies/` in a node's run folder."""

    def __init__(self, run_folder: NodeRunFolder, project: Project) -> None:
        self._path = run_folder.states / "answered.json"
        self._blobs = Blobs(run_folder.replies)
        self._project = project
        config = json.dumps(project.run_config, sort_keys=True).encode()
        self._code = source_digests(project) | {
            _RUN_CONFIG: hashlib.sha256(config).hexdigest()[:16]
        }
        self._index: _ReplyIndex | None = None

    def state_for(self, request: CallRequest) -> str | None:
        """The hash of the state that a call begins with, which is the one the last reply left."""
        return index.state if (index := self._read()) else request.state

    def earlier_reply(self, request: CallRequest, content: str) -> Path | None:
        """The file with the reply that this call has had, or None if the call is to be run.

        Raises `RunError` if the call has been answered before, but that reply cannot be sent again.
        """
        index, key = (self._read() or _ReplyIndex()).after_retry(request), CallKey.of(request)
        if reply := next((reply for reply in index.replies if reply.key == key), None):
            if not reply.code.items() <= self._code.items():  # the user has mended the ClientApp
                return None
            if reply.content == content and self._blobs.is_intact(reply.blob):
                return self._blobs.path(reply.blob)
            problem = "with other content" if reply.content != content else "and lost the reply"
        elif index.may_have_answered(key, request.epoch):
            problem = "and no longer has the reply"
        else:
            return None
        if request.is_retry:
            return None
        raise RunError(
            f"it has answered this call before {problem}; a second reply could give its data away"
        )

    def add(self, request: CallRequest, content: str, reply: Document, state: str | None) -> str:
        """Sync a reply to disk, and make `state` the present one. Only then may it be sent.

        Returns the reply's hash.
        """
        index, key = (self._read() or _ReplyIndex()).after_retry(request), CallKey.of(request)
        kept = [r for r in index.replies if r.key != key and not key.outdates(r.key)]
        outside_rounds = [r.size_bytes for r in kept if not r.key.round]
        size_bytes = sum(map(len, reply.parts))
        changes: dict[str, object] = {"state": state, "round": max(index.round, key.round)}
        has_room = (
            len(outside_rounds) < _MAX_LASTING_REPLIES
            and sum(outside_rounds) + size_bytes <= _MAX_LASTING_BYTES
        )
        if key.round or has_room:
            blob, code = self._blobs.put(reply), self._imported_code()
            kept.append(
                _CachedReply(key=key, content=content, code=code, blob=blob, size_bytes=size_bytes)
            )
        else:
            blob = reply.sha256()
            changes |= index.fields_for_unkept(key, request.epoch)
        index = index.model_copy(update=changes | {"replies": tuple(kept)})
        write_atomically(self._path, [index.encode()])
        sync_directory(self._path.parent)
        self._index = index
        self._blobs.keep_only({kept_reply.blob for kept_reply in kept})
        return blob

    def _read(self) -> _ReplyIndex | None:
        if not self._index and self._path.exists():
            try:
                fields = parse_json(read_bytes(self._path, RECORD))
                check_format(fields["format"], FORMAT_VERSION, self._path)
                self._index = _ReplyIndex.model_validate(fields)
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
    """The message for a damaged state. Starting empty would silently reset a privacy budget."""
    return (
        f"its Context.state is damaged on its disk; to go on with an empty one, stop the node, "
        f"delete {directory}, and start it again"
    )
