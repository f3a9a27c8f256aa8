"""The worker manager: starts and stops workers, and accounts for their cores and memory."""

import selectors
import time
from collections.abc import Callable, Sequence

from umbel.errors import InputError, RunError, UmbelError
from umbel.flower.codec.partial_sum import PartialSum
from umbel.profiling.cards import visible_cards
from umbel.profiling.process_tree import MemoryUsage, ProcessTree
from umbel.profiling.ram import release_free_memory
from umbel.runtime.processes import kill_each, kill_group, members_of_group
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.capacity import Capacity, GpuRoom
from umbel.simulation.pool.gpu.account import GpuAccount
from umbel.simulation.pool.gpu.server_vram import ServerNeed
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.recovery import has_leaked
from umbel.simulation.pool.scheduler import QueuedCall, ResourceOffer
from umbel.simulation.pool.worker.handle import Attempt, WorkerHandle
from umbel.simulation.pool.worker.launcher import WorkerLauncher
from umbel.simulation.pool.worker.main import WorkerReport
from umbel.units import MB, format_bytes

MIN_CORES_FOR_SUMS = 8
"""In a local run with fewer cores, the server adds up all replies itself.

Sums in the workers take more CPU time in all, which pays only if many cores would else be waiting.
"""

_SMALL_CACHE_BYTES = 64 * MB
_MAX_CACHED_SHARE = 0.5  # of a GPU, while the ServerApp may be using it
_MAX_SHARE_FOR_SUMS = 1 / 8  # of the workers' memory
_GRACE_SECONDS = 1.0  # for a worker to clear up, while others wait
_LAST_SECONDS = 30.0  # and for an idle one at the end of the run


class WorkerManager:
    """Starts a worker when there is a call and room for it, and stops one that is in the way."""

    def __init__(
        self,
        launcher: WorkerLauncher,
        limits: Limits,
        replies: ReplyStore,
        selector: selectors.BaseSelector,
        warn: Callable[[str], object],
    ) -> None:
        self.limits = limits
        self.replies = replies
        self.cards = visible_cards(warn)
        self.gpus = [GpuAccount(*gpu, limits.vram_bytes) for gpu in enumerate(self.cards)]
        self.process_tree = ProcessTree(limits.memory_bytes)
        self.busy: list[WorkerHandle] = []
        self.idle: list[WorkerHandle] = []
        self.peak_workers = 0
        self.has_run_out_of_vram = False
        self._launcher = launcher
        self._selector = selector
        self._started_count = 0
        self._sums: dict[int, PartialSum] = {}
        self._unbound: tuple[GpuRoom, ...] = ()
        self._new_worker_bytes = 16 * MB
        self._base_bytes = self.process_tree.usage().base_bytes

    @property
    def room_bytes(self) -> int:
        """What the server leaves of the budget for all workers together."""
        return self.limits.ceiling_bytes - self._base_bytes

    @property
    def max_sum_bytes(self) -> int:
        """How large a worker's sum may be. Without a disk for the replies in it, it has none."""
        is_worth_it = self.replies.are_passing_through or self.limits.cores >= MIN_CORES_FOR_SUMS
        if not (is_worth_it and self.replies.can_spill):
            return 0
        return max(0, int(_MAX_SHARE_FOR_SUMS * self.room_bytes / self.limits.cores))

    @property
    def size(self) -> int:
        """How many workers there are."""
        return len(self.busy) + len(self.idle)

    def describe_room(self) -> str:
        """Say what memory there is, for a client that needs more."""
        return (
            f"the budget (--memory) is {format_bytes(self.limits.memory_bytes)}, of which "
            f"{format_bytes(max(0, self.room_bytes))} is left for clients beside the "
            f"{format_bytes(self._base_bytes)} that the server and the app's imports hold"
        )

    def require_room(self) -> None:
        """Raise if the server leaves no memory for any worker."""
        self.count()
        if self.room_bytes <= 0:
            raise self.no_room()

    def no_room(self) -> UmbelError:
        """The error of a run whose server takes too much of the budget."""
        budget, held = self.limits.memory_bytes, self.replies.held_bytes
        replies = f", with {format_bytes(held)} of replies" if held >= MB else ""
        left = f"the {format_bytes(self.room_bytes)} left is too little for a client; "
        return (RunError if self._started_count else InputError)(
            f"the memory budget is {format_bytes(budget)}, but the run needs "
            f"{format_bytes(budget - self.room_bytes)} or more without any client, for the app's "
            f"imports and what the server holds{replies}; "
            f"{left if self.room_bytes > 0 else ''}raise --memory"
        )

    def offer(self) -> ResourceOffer:
        """What is left for one more call.

        Only the next idle worker's memory counts as taken, since the others can be stopped.
        """
        cores: float = self.limits.cores
        taken = self.idle[-1].resting_bytes if self.idle else self._new_worker_bytes
        for worker in self.busy:
            cores -= worker.attempt.cores if worker.attempt else 0
            taken += worker.claimed_bytes
        rooms = tuple(gpu.room(_bound_to(gpu, self.busy)) for gpu in self.gpus) or self._unbound
        whole_rooms = tuple(gpu.room([]) for gpu in self.gpus) or self._unbound
        whole = Capacity(self.limits.cores, self.room_bytes, whole_rooms)
        return ResourceOffer(Capacity(cores, self.room_bytes - taken, rooms), whole, not self.busy)

    def assign(self, attempt: Attempt, gpu: int | None, *, spare_bytes: int) -> WorkerHandle:
        """Give an attempt to a worker. Other idle workers stay if they fit in `spare_bytes`."""
        if attempt.call.alone:
            for idle_worker in self._in_the_way(attempt.call, gpu):
                self.stop(idle_worker)
        suitable = [w for w in self.idle if w.gpu == gpu or not attempt.allocation.vram_bytes]
        if gpu is not None and self.gpus[gpu].card.is_exclusive:
            # The worker that has the GPU gets the calls that need it, and no others.
            has_gpu, needs_gpu = self.gpus[gpu].is_used_by, bool(attempt.allocation.vram_bytes)
            suitable.sort(key=lambda worker: has_gpu(worker) == needs_gpu)
        worker = suitable[-1] if suitable else self._start_worker(gpu)
        if suitable:
            self.idle.remove(worker)
        worker.attempt = attempt
        self.busy.append(worker)
        while self.idle and sum(other.resting_bytes for other in self.idle) > spare_bytes:
            self.stop(self.idle[0])
        if worker.gpu is not None and not self._clear_gpu(self.gpus[worker.gpu], worker, attempt):
            self.stop(worker, grace_seconds=0)
            return self.assign(attempt, gpu, spare_bytes=spare_bytes)
        self.peak_workers = max(self.peak_workers, self.size)
        return worker

    def reserve_for(self, server: ServerNeed) -> None:
        """Plan without the VRAM that the ServerApp has used and given back."""
        for gpu in self.gpus:
            if not self.busy:  # the server may have taken some since the last count
                self._count_gpu(gpu)
            gpu.server_bytes = server.extra_bytes.get(gpu.card.uuid, 0)

    def make_room_for(self, server: ServerNeed) -> None:
        """Have the idle workers give back the VRAM that the ServerApp may use next."""
        self.reserve_for(server)
        if not server.is_known:
            self._collect_sums()
            for worker in list(self.idle):
                if worker.holding or any(gpu.is_used_by(worker) for gpu in self.gpus):
                    self.stop(worker)
        for gpu in self.gpus:
            if not gpu.card.is_exclusive:  # a server that has used an exclusive one keeps it
                # Caches are cheap to fill again, and the server may need more than it ever has.
                self._take_back(gpu, int((1 - _MAX_CACHED_SHARE) * gpu.whole_bytes))

    def unbind(self) -> None:
        """Let new workers see all GPUs, for an app that chooses among them itself."""
        self._unbound = (GpuRoom(None, "", sum(gpu.card.total_bytes for gpu in self.gpus)),)
        self.gpus = []
        for worker in (*self.busy, *self.idle):
            worker.must_be_replaced |= worker.gpu is not None
            worker.gpu = None
        for worker in [worker for worker in self.idle if worker.must_be_replaced]:
            self.stop(worker)

    def update_from(
        self, worker: WorkerHandle, report: WorkerReport, call: QueuedCall | None
    ) -> None:
        """Record the memory and the CPU time that a worker reports of itself."""
        worker.cpu_seconds, worker.holding = report.cpu_seconds, report.holding
        worker.resting_bytes = self.process_tree.private_bytes(worker.pid, report.resting_bytes)
        worker.sum_number, worker.sum_bytes = report.sum_number, report.sum_bytes
        worker.note_size(report.resting_bytes - report.sum_bytes, call)
        self._new_worker_bytes = max(
            self._new_worker_bytes, worker.resting_bytes - worker.grown_bytes - worker.sum_bytes
        )

    def take_sum(self, number: int) -> PartialSum:
        """Collect and add up the idle workers' sums for a fold."""
        self._collect_sums()
        sums, self._sums = self._sums, {}
        return sums.get(number, PartialSum())

    def release(self, worker: WorkerHandle) -> None:
        """Make a worker idle after its calls, or stop it if it leaks or must be replaced."""
        worker.attempt = None
        share_bytes = self.room_bytes // self.size
        warm_bytes = worker.resting_bytes - worker.grown_bytes
        if worker.gpu is not None and worker.holding != worker.counted_holding:
            worker.counted_holding = worker.holding
            self._count_gpu(self.gpus[worker.gpu])
        leaks = has_leaked(worker.grown_bytes, worker.regrown_bytes, warm_bytes, share_bytes)
        if leaks or worker.must_be_replaced:
            self.stop(worker)
        else:
            self.busy.remove(worker)
            self.idle.append(worker)

    def stop(self, worker: WorkerHandle, grace_seconds: float = _GRACE_SECONDS) -> int | None:
        """End a worker and wait until its memory is free. Returns its exit code, if known."""
        (self.busy if worker in self.busy else self.idle).remove(worker)
        self._selector.unregister(worker.channel)
        if grace_seconds:
            worker.request_shutdown()
            worker.channel.await_end(time.monotonic() + grace_seconds)
        # Some of what it started may have left its group, and some may be new to the process tree.
        kill_each({*self.process_tree.remove_worker(worker.pid), *members_of_group(worker.pid)})
        kill_group(worker.pid)
        worker.channel.close()
        return self._launcher.reap(worker.pid)

    def count(self) -> MemoryUsage:
        """Measure the memory of the process tree, and record what each running call holds."""
        usage = self.process_tree.usage()
        if usage.total_bytes > self.limits.ceiling_bytes:
            release_free_memory()  # the server's heap keeps the last round's replies
            usage = self.process_tree.usage()
        self._base_bytes = usage.base_bytes
        for worker in self.busy:
            if attempt := worker.attempt:
                held = usage.of(worker.pid) - worker.resting_bytes
                attempt.record_memory(held, usage.helpers[worker.pid])
        for gpu in self.gpus:
            if gpu.is_stale:
                self._count_gpu(gpu)
        return usage

    def close(self) -> None:
        """End all workers, and the fork server."""
        self.process_tree.find_children()
        workers, began = [*self.busy, *self.idle], time.monotonic()
        for worker in workers:
            worker.request_shutdown()
        for worker in workers:
            worker.channel.await_end(began + (_GRACE_SECONDS if worker.attempt else _LAST_SECONDS))
            self.stop(worker, grace_seconds=0)
        self._launcher.close()

    def _collect_sums(self) -> None:
        holders = [(w, w.sum_number) for w in self.idle if w.sum_number is not None]
        for worker, _ in holders:
            worker.ask_for_sum()
        for worker, number in holders:
            if not worker.receive_sum(self._sums.setdefault(number, PartialSum())):
                self.stop(worker, grace_seconds=0)

    def _count_gpu(self, gpu: GpuAccount) -> None:
        gpu.count(_bound_to(gpu, [*self.busy, *self.idle]))

    def _in_the_way(self, call: QueuedCall, gpu: int | None) -> list[WorkerHandle]:
        """The idle workers to stop before a last attempt. Any may hold unreported memory."""
        if not call.min_vram_bytes or gpu is None:
            return list(self.idle)
        return _bound_to(self.gpus[gpu], self.idle) if self.gpus[gpu].card.read().used_bytes else []

    def _spare_vram_bytes(self, gpu: GpuAccount) -> int:
        return gpu.spare_bytes(_bound_to(gpu, [*self.busy, *self.idle]))

    def _take_back(self, gpu: GpuAccount, wished_bytes: int = 0) -> None:
        """Free the VRAM of idle workers.

        Their caches are emptied until `wished_bytes` are spare. The workers themselves are stopped
        while the GPU is overbooked.
        """
        holders = [worker for worker in _bound_to(gpu, self.idle) if gpu.is_used_by(worker)]
        for worker in sorted(holders, key=_cache_bytes, reverse=True):
            is_short = self._spare_vram_bytes(gpu) < wished_bytes
            if is_short and _cache_bytes(worker) and not worker.free_vram():
                self.stop(worker, grace_seconds=0)
        for worker in holders:
            if self._spare_vram_bytes(gpu) < 0 and worker in self.idle:
                self.stop(worker)

    def _clear_gpu(self, gpu: GpuAccount, starting: WorkerHandle, attempt: Attempt) -> bool:
        """Free the VRAM that is in the way of a call. False if its worker did not answer.

        A running call cannot give back anything. So its worker keeps a cache that the call has no
        use for only if the largest client would still fit.
        """
        self._take_back(gpu)
        gpu.largest_bytes = max(
            gpu.largest_bytes, attempt.allocation.vram_bytes * (not attempt.call.alone)
        )
        is_hoarding = (
            _cache_bytes(starting) > 1.25 * attempt.allocation.vram_bytes + _SMALL_CACHE_BYTES
        )
        if is_hoarding and self._spare_vram_bytes(gpu) < gpu.largest_bytes + gpu.context_bytes:
            return starting.free_vram()
        return True

    def _start_worker(self, gpu: int | None) -> WorkerHandle:
        self._started_count += 1
        uuid = None if gpu is None else self.gpus[gpu].card.uuid
        worker = WorkerHandle(
            self._started_count, self._launcher.new_worker(self.replies.new_file(), uuid), gpu
        )
        self.process_tree.add_worker(worker.pid)
        self._selector.register(worker.channel, selectors.EVENT_READ, worker)
        return worker


def _bound_to(gpu: GpuAccount, workers: Sequence[WorkerHandle]) -> list[WorkerHandle]:
    return [worker for worker in workers if worker.gpu == gpu.index]


def _cache_bytes(worker: WorkerHandle) -> int:
    return worker.holding.cache_bytes if worker.holding else 0
