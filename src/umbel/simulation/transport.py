"""The simulated clients as the Grid sees them: messages go to the pool, and replies come back."""

import copy
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from flwr.app import Message

from umbel.errors import UmbelError
from umbel.flower.calls import Call, Fault, reply_to
from umbel.flower.codec.content import size_of
from umbel.flower.codec.packing import pack
from umbel.flower.codec.spill import real_disk
from umbel.profiling.estimates import Estimates
from umbel.profiling.records import ProfileLog, read_profiles
from umbel.rounds.client_states import ClientStates
from umbel.rounds.options import OWN_LOOP, refuse_without_loop
from umbel.rounds.screening.screen import fault_in
from umbel.rounds.statistics import Sending, sendings_of
from umbel.rounds.tracker import RoundTracker
from umbel.runs.events import CallSummary, OwnLoop
from umbel.runs.folder import RunFolder
from umbel.runtime.grid import PendingReply
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.backends import OpenPool
from umbel.simulation.pool.interface import AttemptResult
from umbel.simulation.pool.recovery import host_failure
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.time.calibration import Calibration

_PROGRESS_SECONDS = 0.1


class _Awaited(NamedTuple):
    reply: PendingReply
    round: int
    silent_on_timeout: bool
    """As in Flower, a sender's timeout gives no reply, and an expired TTL gives an error."""


class PoolTransport:
    """Carries messages to a pool of workers, and keeps the record of every call."""

    def __init__(
        self,
        settings: SimulationSettings,
        folder: RunFolder,
        tracker: RoundTracker,
        emit: Callable[[object], None],
        open_pool: OpenPool,
        nodes: ClientStates,
        calibration: Calibration,
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._calibration = calibration
        self._tracker = tracker
        self._emit = emit
        self._profiles = ProfileLog(folder)
        self._began = time.monotonic()
        self._next_progress = 0.0
        self._lock = threading.Lock()
        self._awaited: dict[str, _Awaited] = {}
        self._stopped: BaseException | None = None
        self._has_own_loop = self._is_closing = False
        disk = real_disk(folder.path)
        self._replies = ReplyStore(disk or folder.path, settings.memory_bytes, can_spill=bool(disk))
        estimates = _estimates(settings)
        for client, message_type, profile in read_profiles(folder):  # of a run that is resumed
            self._profiles.count(message_type, profile)
            estimates.learn(client, message_type, profile)
        self.pool = open_pool(self._replies, estimates, nodes, self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        failure, self._is_closing = self._stopped, True
        self.pool.close()
        self._profiles.flush()
        if failure:  # even if the app caught it and went on
            raise failure

    def summaries(self) -> tuple[CallSummary, ...]:
        """The profiles in brief."""
        return self._profiles.summaries()

    def send(self, messages: Sequence[Message], timeout: float | None) -> list[PendingReply]:
        """Start the calls. Each is allowed `timeout` seconds, or its TTL if that is shorter."""
        distinct = {id(message.content): message.content for message in messages}
        contents = {key: pack(content) for key, content in distinct.items()}
        sendings = sendings_of(messages)
        self._check_loop(sendings)
        number, keys = self._tracker.sent(sendings)
        tasks, awaited = [], {}
        for message, sending, key in zip(messages, sendings, keys, strict=True):
            metadata, seed_key = copy.copy(message.metadata), (self._settings.seed, *key)
            limit = metadata.ttl if timeout is None else min(timeout, metadata.ttl)
            call = Call(sending.client, metadata, contents[id(message.content)], seed_key, limit)
            tasks.append(call)
            awaited[metadata.message_id] = _Awaited(PendingReply(), number, limit < metadata.ttl)
        with self._lock:
            if self._stopped:
                raise self._stopped
            self._awaited.update(awaited)
            self.pool.submit(tasks)
        self._report_progress()
        return [item.reply for item in awaited.values()]

    def ended(self, ending: AttemptResult) -> None:
        """Record a try, and unless another follows, deliver its reply."""
        call, outcome = ending.call, ending.outcome
        awaited = self._awaited[call.metadata.message_id]
        reply = reply_to(call, outcome)
        fault = outcome if isinstance(outcome, Fault) else fault_in(call.client, reply)
        if ending.profile:
            self._profiles.add(
                call.client,
                call.message_type,
                ending.profile,
                round=awaited.round,
                outcome=fault.cause if fault else "ok",
                **ending.place.description(),
                started=round(ending.started - self._began, 6),
            )
        if fault:
            self._tracker.failed(
                awaited.round, call.client, call.message_type, fault, retried=ending.retried
            )
        if ending.retried:
            return
        if fault and fault.blames_host:  # an error reply would make the weights depend on the host
            raise host_failure(fault.cause, fault.reason)
        if ending.profile:
            self._calibration.observe(reply, ending.profile.cpu_seconds)
        if not self._replies.can_spill and self._replies.is_full:
            self._tracker.notify(
                "the run folder is in memory, so replies stay there; put it on a disk"
            )
        size_bytes = size_of(reply.content) if reply.has_content() else 0
        self._tracker.answered(
            awaited.round, call.client, call.message_type, usable=not fault, size_bytes=size_bytes
        )
        is_silent = fault and fault.cause == "timeout" and awaited.silent_on_timeout
        if self._report_progress() or len(self._awaited) == 1:
            self._profiles.flush()
        del self._awaited[call.metadata.message_id]
        awaited.reply.set_result(None if is_silent else reply)

    def noticed(self, text: str, *, is_warning: bool = True) -> None:
        """Pass on a notice, once."""
        self._tracker.notify(text, is_warning=is_warning)

    def aborted(self, error: BaseException) -> None:
        """Wake everyone who waits for a reply."""
        with self._lock:
            self._stopped = self._tracker.fatal_error = error
            for awaited in self._awaited.values():
                awaited.reply.set_exception(error)
        if isinstance(error, UmbelError) and not self._is_closing:
            self._emit(error)  # the supervisor then stops an app that catches it and goes on

    def _check_loop(self, sendings: Sequence[Sending]) -> None:
        """Tell an app that trains without Umbel's loop what it cannot have."""
        settings, tracker = self._settings, self._tracker
        if self._has_own_loop or not tracker.is_own_training(sendings):
            return
        self._has_own_loop = True
        resumes = settings.resume and not self._folder.checkpoints_path.exists()
        refuse_without_loop(settings.rules.loop_flags + ["--resume"] * resumes)
        self._emit(OwnLoop())
        if settings.fleet and any(k.dropout or k.availability < 1 for k in settings.fleet.kinds):
            tracker.notify(f"{OWN_LOOP}, so no device goes offline or drops out")

    def _report_progress(self) -> bool:
        if (now := time.monotonic()) < self._next_progress:
            return False
        self._next_progress = now + _PROGRESS_SECONDS
        if progress := self._tracker.progress(self.pool.workers):
            self._emit(progress)
        return True


def _estimates(settings: SimulationSettings) -> Estimates:
    cores, ram, vram = (
        settings.client_cpus,
        settings.client_memory_bytes,
        settings.client_vram_bytes,
    )
    if not settings.profiling:
        cores, ram, vram = cores or settings.threads, ram or 0, vram or 0
    estimates = Estimates(settings.threads, cores, ram, vram)
    if settings.profiles:
        for client, message_type, profile in read_profiles(RunFolder(settings.profiles)):
            estimates.learn(client, message_type, profile)
    return estimates
