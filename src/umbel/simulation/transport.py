"""The simulator's transport: runs each call on a pool of workers, and logs its profile."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from flwr.app import Message, RecordDict

from umbel.errors import UmbelError
from umbel.flower.app.pickled_client import ClientPublisher
from umbel.flower.calls import Call, Fault, PackedReply, WrittenFiles, fault_in, reply_to
from umbel.flower.codec.fold import Fold, present_fold
from umbel.flower.codec.packing import Packed, pack
from umbel.flower.codec.partial_sum import FoldRequest, weighted_reply_of
from umbel.flower.codec.spill import real_disk
from umbel.profiling.estimates import Estimates
from umbel.profiling.records import ProfileLog, read_profiles
from umbel.rounds.client_states import ClientStates
from umbel.rounds.network import Arrival
from umbel.rounds.tracker import RoundTracker
from umbel.runs.events import CallSummary, ClientFiles, OwnLoop
from umbel.runs.folder import RunFolder
from umbel.runtime.compression import CompressedContent
from umbel.runtime.spilling import ReplyStore
from umbel.runtime.transport import OpenCall, Transport
from umbel.selection.stragglers import Cutoff
from umbel.simulation.options import DEFAULT_HOST_TIMEOUT_SECONDS, SimulationOptions
from umbel.simulation.pool.backends import OpenPool
from umbel.simulation.pool.interface import AttemptResult
from umbel.simulation.pool.recovery import host_failure
from umbel.simulation.redo import ResumePoint
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.time.calibration import Calibration

_PROGRESS_SECONDS = 0.1


class PoolTransport(Transport[Packed]):
    """Submits calls to the pool, and as its `PoolListener`, delivers their replies.

    It runs every call to its end whatever the cutoff, since that is in simulated time.
    """

    def __init__(
        self,
        settings: SimulationSettings,
        folder: RunFolder,
        tracker: RoundTracker,
        emit: Callable[[object], None],
        open_pool: OpenPool,
        client_states: ClientStates,
        calibration: Calibration,
        resume_point: ResumePoint,
        publisher: ClientPublisher | None,
    ) -> None:
        super().__init__(settings.options, settings.options.seed, tracker)
        self._settings = settings
        self._resume_point = resume_point
        self._publisher = publisher
        self._calibration = calibration
        self._emit = emit
        self._profiles = ProfileLog(folder)
        self._began = time.monotonic()
        self._next_progress = 0.0
        self._lock = threading.RLock()  # under --debug, calls end within `submit`
        self._open: dict[str, OpenCall] = {}
        self._fold: weakref.ref[Fold] | None = None  # weak, since it holds the round's replies
        self._provisional: dict[str, Callable[[], None]] = {}
        """For each call with a provisional result, the function that delivers its reply."""
        self._pool_error: BaseException | None = None
        self._is_closing = False
        self._written_folders: set[str] = set()
        self._has_state_files = False
        disk = real_disk(folder.path)
        self._replies = ReplyStore(disk or folder.path, settings.memory_bytes, can_spill=bool(disk))
        estimates = _first_estimates(settings.options)
        for client, message_type, profile in read_profiles(folder):  # of a run that is resumed
            self._profiles.count(message_type, profile)
            estimates.learn(client, message_type, profile)
        self.pool = open_pool(self._replies, estimates, client_states, self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        failure, self._is_closing = self._pool_error, True
        self.pool.close()
        self._profiles.flush()
        if failure:  # even if the app caught it and went on
            raise failure

    def summaries(self) -> tuple[CallSummary, ...]:
        """A summary of the profiles for each message type."""
        return self._profiles.summaries()

    def ended(self, result: AttemptResult) -> None:
        """Log an attempt, and unless the call is tried again, deliver its reply."""
        message_id, outcome = result.call.metadata.message_id, result.outcome
        call, reply = self._open[message_id], reply_to(result.call, outcome)
        fault = outcome if isinstance(outcome, Fault) else fault_in(call.client, reply)
        if fault and fault.cause == "timeout" and self._settings.fleet:
            fault = fault._replace(blames_host=True)
        self._log_profile(result, call.round, fault, reply)
        if fault and (result.retried or fault.blames_host):
            self._tracker.failed(
                call.round, call.client, result.call.message_type, fault, retried=result.retried
            )
            if result.retried:
                return
            # An error reply in its place would make the weights depend on the machine.
            raise host_failure(fault.cause, fault.reason)
        if isinstance(outcome, PackedReply):
            self._take_note_of(outcome, result.call, call.round)
        if result.profile:
            self._calibration.observe(reply, result.profile.cpu_seconds)
        if not self._replies.can_spill and self._replies.is_full:
            self._tracker.notify(
                "the run folder is in memory, so replies stay there; put it on a disk"
            )
        self._provisional.pop(message_id, None)  # of an attempt on a machine that was lost
        if result.is_provisional:
            self._provisional[message_id] = partial(self._deliver, result.call, reply, fault)
            self._report_progress()
        else:
            self._deliver(result.call, reply, fault)

    def confirmed(self, calls: Sequence[Call]) -> None:
        """Deliver the replies of these calls, which were provisional."""
        for call in calls:
            self._provisional.pop(call.metadata.message_id)()

    def noticed(self, text: str, *, is_warning: bool = True) -> None:
        """Pass on a notice of the pool's."""
        self._tracker.notify(text, is_warning=is_warning)

    def aborted(self, error: BaseException) -> None:
        """Raise the error that has stopped the pool in every thread that waits for a reply."""
        with self._lock:
            self._pool_error = self._tracker.fatal_error = error
            for call in self._open.values():
                if call.pending:
                    call.pending.set_exception(error)
        if isinstance(error, UmbelError) and not self._is_closing:
            self._emit(error)  # the supervisor then stops an app that catches it and goes on

    def _encode(self, content: RecordDict, compressed: CompressedContent | None) -> Packed:
        """A worker gets the full model, since it also decodes the reply."""
        return pack(content)

    def _start(
        self,
        calls: Sequence[OpenCall],
        messages: Sequence[Message],
        contents: Sequence[Packed],
        timeout: float | None,
        cutoff: Cutoff | None,
    ) -> None:
        fold = self._join_fold(calls)
        submitted = [
            Call(
                call.client,
                call.metadata,
                content,
                call.seed_key,
                self._limit(call, timeout),
                compression=call.compression,
                fold=fold,
            )
            for call, content in zip(calls, contents, strict=True)
        ]
        if self._publisher and (update := self._publisher.update()):
            submitted = [call.with_app_update(update) for call in submitted]
        with self._lock:
            if self._pool_error:
                raise self._pool_error
            self._open.update({call.metadata.message_id: call for call in calls})
            self.pool.submit(submitted)
        self._report_progress()

    def _join_fold(self, calls: Sequence[OpenCall]) -> FoldRequest | None:
        """Have the workers add up the replies, if these are the calls of a round that is folded.

        A pool may undo such a call, and so no client may have a second one.
        """
        fold, clients = present_fold.get(), {call.client for call in calls}
        if not (fold and calls[0].is_in_phase) or self._open or len(clients) < len(calls):
            return None
        self._fold = weakref.ref(fold)
        fold.take_sum = partial(self.pool.take_sum, fold.request.number)
        return fold.request

    def _take_note_of(self, reply: PackedReply, call: Call, number: int) -> None:
        if reply.warning:
            self._tracker.notify(reply.warning)
        if reply.files:
            self._report_files(number, reply.files)
        if call.fold and reply.spilled and self._fold and (fold := self._fold()):
            assert isinstance(reply.body, Packed)
            if term := weighted_reply_of(reply.body, call.fold.weight_key, reply.spilled):
                fold.terms[call.metadata.message_id] = term

    def _deliver(self, sent: Call, reply: Message, fault: Fault | None) -> None:
        call = self._open[sent.metadata.message_id]
        self._record_end(call, reply, fault)
        if self._report_progress() or len(self._open) == 1:
            self._profiles.flush()
        del self._open[sent.metadata.message_id]
        # As in Flower, the sender's timeout gives no reply, and an expired TTL gives an error.
        has_timeout = sent.limit_seconds < call.metadata.ttl
        call.deliver(None if has_timeout and fault and fault.cause == "timeout" else Arrival(reply))

    def _limit(self, call: OpenCall, timeout: float | None) -> float:
        """How long a call may run on the host. With a fleet, the app's limits are simulated."""
        if self._settings.fleet:
            return self._settings.options.host_timeout or DEFAULT_HOST_TIMEOUT_SECONDS
        return min(math.inf if timeout is None else timeout, call.metadata.ttl)

    def _on_own_loop(self) -> None:
        self._emit(OwnLoop())

    def _report_files(self, number: int, files: WrittenFiles) -> None:
        if files.rewritten and not self._has_state_files:
            self._has_state_files = True
            self._emit(ClientFiles(round=number, path=files.rewritten, is_state=True))
        for folder in sorted(files.folders - self._written_folders):
            self._written_folders.add(folder)
            self._emit(ClientFiles(round=number, path=folder, is_state=False))

    def _log_profile(
        self, result: AttemptResult, number: int, fault: Fault | None, reply: Message
    ) -> None:
        timed = {"examples": self._calibration.examples_in(reply)} if self._settings.fleet else {}
        if result.profile and not self._resume_point.has_record_of(
            number, result.call.message_type
        ):
            self._profiles.add(
                result.call.client,
                result.call.message_type,
                result.profile,
                round=number,
                outcome=fault.cause if fault else "ok",
                **timed,
                **result.place.description(),
                started=round(result.started - self._began, 6),
            )

    def _report_progress(self) -> bool:
        """Emit the round's progress if that is due, and say whether it was."""
        if (now := time.monotonic()) < self._next_progress:
            return False
        self._next_progress = now + _PROGRESS_SECONDS
        if progress := self._tracker.progress(self.pool.workers):
            self._emit(replace(progress, answered=progress.answered + len(self._provisional)))
        return True


def _first_estimates(options: SimulationOptions) -> Estimates:
    """What clients are expected to need, from the options and from an earlier run's profiles."""
    cores, ram, vram = options.client_cpus, options.client_memory, options.client_vram
    if not options.profiling:
        cores, ram, vram = cores or options.threads, ram or 0, vram or 0
    estimates = Estimates(options.threads, cores, ram, vram)
    if options.profiles:
        for client, message_type, profile in read_profiles(RunFolder(options.profiles)):
            estimates.learn(client, message_type, profile)
    return estimates
