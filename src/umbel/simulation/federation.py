"""The simulated clients as the Grid sees them: messages go to the pool, and replies come back."""

import copy
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from flwr.app import Message

from umbel.errors import RunError
from umbel.flower.client import Call, Fault, reply_to
from umbel.flower.codec import pack
from umbel.flower.grid import PendingReply
from umbel.flower.identity import client_of
from umbel.flower.legacy import refusal_in
from umbel.profiling.estimates import LEAST_CORES, Estimates
from umbel.profiling.records import ProfileLog, read_profiles
from umbel.rounds.tracker import RoundTracker, Sending
from umbel.runs.events import CallSummary, Failure
from umbel.runs.folder import RunFolder
from umbel.simulation.settings import Settings
from umbel.units import format_count
from umbel.workers.crew import Limits
from umbel.workers.nursery import Nursery, most_possible_workers
from umbel.workers.pool import Ending, Pool, Task

_PROGRESS_SECONDS = 0.1


class _Awaited(NamedTuple):
    reply: PendingReply
    round: int
    silent_on_timeout: bool
    """As in Flower, a sender's timeout gives no reply, and an expired TTL gives an error."""


class Federation:
    """Carries messages to a pool of workers, and keeps the record of every call."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        tracker: RoundTracker,
        emit: Callable[[object], None],
        nursery: Nursery,
    ) -> None:
        self._seed = settings.seed
        self._tracker = tracker
        self._emit = emit
        self._profiles = ProfileLog(folder)
        self._began = time.monotonic()
        self._next_progress = 0.0
        self._lock = threading.Lock()
        self._awaited: dict[str, _Awaited] = {}
        self._stopped: BaseException | None = None
        self._places: set[str] = set()
        self._calls: Counter[str] = Counter()
        self._successes: Counter[str] = Counter()
        limits = Limits(
            settings.cores, settings.memory_bytes, _most_workers(settings), settings.memory_is_given
        )
        self._pool = Pool(nursery, limits, _estimates(settings), self, profiling=settings.profiling)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        failure = self._stopped
        self._pool.close()
        self._profiles.flush()
        if failure:  # even if the app caught it and went on
            raise failure

    @property
    def most_workers(self) -> int:
        """The most workers that there have been at once."""
        return self._pool.most_workers

    def summaries(self) -> tuple[CallSummary, ...]:
        """The profiles in brief."""
        return self._profiles.summaries()

    def require_success(self) -> None:
        """Raise if nothing was trained, or, in a run without training, nothing answered at all."""
        training = [name for name in self._calls if name.partition(".")[0] == "train"]
        names = training or list(self._calls)
        if names and not any(self._successes[name] for name in names):
            calls = format_count(sum(self._calls[name] for name in names), "call")
            raise RunError(
                f"every client failed: no reply to {calls}{' to train' if training else ''} "
                "was usable"
            )
        if self._tracker.trained_in_vain:  # as under SecAgg+, whose key exchange is training too
            raise RunError("every client failed: none came to the end of a round's training")

    def send(self, messages: Sequence[Message], timeout: float | None) -> list[PendingReply]:
        """Start the calls. Each is allowed `timeout` seconds, or its TTL if that is shorter."""
        distinct = {id(message.content): message.content for message in messages}
        contents = {key: pack(content) for key, content in distinct.items()}
        sendings = [
            Sending(client_of(m.dst_node_id), m.message_type, m.group_id)
            for m in (message.metadata for message in messages)
        ]
        number, turns = self._tracker.sent(sendings)
        tasks, awaited = [], {}
        for message, (client, message_type, _), turn in zip(messages, sendings, turns, strict=True):
            metadata = copy.copy(message.metadata)
            seed_key = (self._seed, client, message_type, *turn)
            limit = metadata.ttl if timeout is None else min(timeout, metadata.ttl)
            call = Call(client, metadata, contents[id(message.content)], seed_key)
            tasks.append(Task(call, limit))
            awaited[metadata.message_id] = _Awaited(PendingReply(), number, limit < metadata.ttl)
        with self._lock:
            if self._stopped:
                raise self._stopped
            self._awaited.update(awaited)
            self._pool.submit(tasks)
        self._report_progress()
        return [item.reply for item in awaited.values()]

    def ended(self, ending: Ending) -> None:
        """Record a try, and unless another follows, deliver its reply."""
        call, outcome = ending.call, ending.outcome
        awaited = self._awaited[call.metadata.message_id]
        reply = reply_to(call, outcome)
        fault = outcome if isinstance(outcome, Fault) else _fault_in(call.client, reply)
        if ending.profile:
            self._profiles.add(
                call.client,
                call.message_type,
                ending.profile,
                round=awaited.round,
                outcome=fault.cause if fault else "ok",
                worker=ending.worker,
                started=round(ending.started - self._began, 6),
            )
        if fault:
            self._report_failure(call, awaited.round, fault, retried=ending.retried)
        if ending.retried:
            return
        self._calls[call.message_type] += 1
        self._successes[call.message_type] += not fault
        self._tracker.answered(awaited.round, call.client, call.message_type, usable=not fault)
        is_silent = fault and fault.cause == "timeout" and awaited.silent_on_timeout
        if self._report_progress() or len(self._awaited) == 1:
            self._profiles.flush()
        del self._awaited[call.metadata.message_id]
        awaited.reply.set_result(None if is_silent else reply)

    def aborted(self, error: BaseException) -> None:
        """Wake everyone who waits for a reply."""
        with self._lock:
            self._stopped = error
            for awaited in self._awaited.values():
                awaited.reply.set_exception(error)

    def _report_failure(self, call: Call, number: int, fault: Fault, *, retried: bool) -> None:
        is_new = bool(fault.place) and fault.place not in self._places and not retried
        if is_new and fault.place:
            self._places.add(fault.place)
        self._emit(
            Failure(
                round=number,
                client=call.client,
                message_type=call.message_type,
                cause=fault.cause,
                reason=fault.reason,
                traceback=fault.traceback if is_new else None,
                retried=retried,
            )
        )

    def _report_progress(self) -> bool:
        if (now := time.monotonic()) < self._next_progress:
            return False
        self._next_progress = now + _PROGRESS_SECONDS
        if progress := self._tracker.progress(self._pool.workers):
            self._emit(progress)
        return True


def _fault_in(client: int, reply: Message) -> Fault | None:
    if reply.has_error():
        error = reply.error
        return Fault("error", f"client {client} replied with error {error.code}: {error.reason}")
    if (refusal := refusal_in(reply.content)) is not None:
        return Fault("error", f"client {client} replied: {refusal}")
    return None


def _most_workers(settings: Settings) -> int:
    lightest = min(LEAST_CORES, settings.client_cpus or 1)
    return min(settings.workers or math.ceil(settings.cores / lightest), most_possible_workers())


def _estimates(settings: Settings) -> Estimates:
    cores, memory_bytes = settings.client_cpus, settings.client_memory_bytes
    if not settings.profiling:
        cores, memory_bytes = cores or settings.threads, memory_bytes or 0
    estimates = Estimates(settings.threads, cores, memory_bytes)
    if settings.profiles:
        for client, message_type, profile in read_profiles(RunFolder(settings.profiles)):
            estimates.learn(client, message_type, profile)
    return estimates
