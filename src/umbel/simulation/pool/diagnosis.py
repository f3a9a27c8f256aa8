"""Works out why a call failed, and whether its client or the machine is to blame."""

import signal

from umbel.flower.calls import Fault
from umbel.profiling.machine import OomKills
from umbel.runtime.processes import describe_exit
from umbel.simulation.pool.recovery import MAX_CRASHES
from umbel.simulation.pool.worker.handle import Attempt, WorkerHandle
from umbel.simulation.pool.worker.main import OUT_OF_MEMORY_STATUS
from umbel.simulation.pool.worker.manager import WorkerManager


class FaultDiagnosis:
    """Adds to a fault what only the pool knows: the machine's memory, and the kernel's kills."""

    def __init__(self, manager: WorkerManager) -> None:
        self._manager = manager
        self._oom_kills = OomKills()

    def of_exception(self, worker: WorkerHandle, attempt: Attempt, fault: Fault) -> Fault:
        """The fault of a client that raised."""
        # A client raises an error of any kind when the kernel kills one of its data loaders.
        if fault.cause == "raised" and self._oom_kills.any_since(attempt.started):
            reason = f"{fault.reason}, after the kernel killed a process for lack of memory"
            fault = fault._replace(cause="memory", reason=reason, blames_host=True)
        if fault.cause == "memory":
            return fault._replace(reason=f"{fault.reason}; {self._manager.describe_room()}")
        if fault.cause == "vram" and worker.gpu is not None:
            gpu = self._manager.gpus[worker.gpu]
            return fault._replace(reason=f"{fault.reason}; {gpu.describe()}")
        return fault

    def of_death(self, worker: WorkerHandle, attempt: Attempt, exit_code: int | None) -> Fault:
        """The fault of a client whose worker has died."""
        call = attempt.call
        lost = f"client {call.client} lost its worker, which {describe_exit(exit_code)}"
        tries = f"(try {call.crashes + 1} of {MAX_CRASHES})"
        # Where the kernel keeps no count of its kills, any SIGKILL may be one of them.
        has_killed = self._oom_kills.any_since(attempt.started) is not False
        if exit_code == OUT_OF_MEMORY_STATUS or (exit_code == -signal.SIGKILL and has_killed):
            reason = f"{lost} when the system ran out of memory; {self._manager.describe_room()}"
            return Fault("memory", reason, blames_host=True)
        if not worker.is_ready:
            reason = f"{lost} while it imported the app {tries}; app.log has its last words"
            return Fault("crashed", reason, blames_host=True)
        return Fault("crashed", f"{lost} {tries}")
