"""Runs a sweep's runs side by side, each on a thread that follows its engine."""

import os
import queue
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from umbel.runs.events import Failure, Notice, Progress
from umbel.runs.observer import Observer
from umbel.simulation.shared_files import FileLogs
from umbel.simulation.sweeps.launcher import EngineServer, SweepLauncher
from umbel.simulation.sweeps.runs import PlannedRun
from umbel.simulation.sweeps.shares import share_of

_CHECK_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class RunCallbacks:
    """What a `SweepRunner` calls, always on the thread that runs the sweep."""

    progressed: Callable[[PlannedRun, Progress], None]
    ended: Callable[[PlannedRun], None]
    warned: Callable[[PlannedRun, str], None]
    notify: Callable[[str], None]


class SweepRunner:
    """Brings runs to their end, so that each has the result that it would have alone.

    Args:
        server: Forks the engines.
        variables: Further environment variables for the engines.
        callbacks: Are told what happens.
    """

    def __init__(
        self, server: EngineServer, variables: Mapping[str, str], callbacks: RunCallbacks
    ) -> None:
        self._server = server
        self._variables = variables
        self._callbacks = callbacks
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def run(self, runs: Sequence[PlannedRun], parallel: int, scratch: Path | None) -> None:
        """Run all, `parallel` at a time. One that fails gets a second try with all the machine.

        With a `scratch` folder for the logs, it is checked that the runs share no file.
        """
        self._run_some(runs, parallel, FileLogs(scratch) if scratch and parallel > 1 else None)
        self._run_some([run for run in runs if run.state == "unfinished"], 1, None)
        self._server.close()
        own_faults = set()
        for run in runs:
            if run.state == "failed":
                # An error that has come again in a run alone is the app's own.
                if (error := str(run.error)) not in own_faults:
                    self._run_some([run], 1, None)
                    own_faults |= {error} & {str(run.error)}
                if run.state == "failed":
                    self._callbacks.ended(run)

    def _run_some(self, runs: Sequence[PlannedRun], parallel: int, logs: FileLogs | None) -> None:
        """Run until all have ended, or until `logs` show that they share a file."""
        waiting, going = deque(enumerate(runs)), dict[Future[None], int]()
        interruption, interrupt = os.pipe()
        library_bytes, shared = self._server.memory_bytes, None
        pool = ThreadPoolExecutor(parallel, "umbel-sweep")
        try:
            while (waiting or going) and not shared:
                while waiting and len(going) < parallel:
                    index, run = waiting.popleft()
                    variables = {**self._variables, **(logs.begin(index) if logs else {})}
                    future = pool.submit(
                        run.run,
                        share_of(run.settings, index, len(runs), parallel, library_bytes),
                        _RunObserver(run, self._callbacks, self._inbox.put),
                        SweepLauncher(self._server, variables, interruption),
                    )
                    future.add_done_callback(lambda _: self._inbox.put(tuple))  # wakes the loop
                    going[future] = index
                self._relay()
                shared = logs and logs.shared_file()
                for future in [future for future in going if future.done() and not shared]:
                    future.result()
                    index = going.pop(future)
                    shared = logs and logs.shared_file(ended=index)
                    if runs[index].state != "failed" and not (shared and index in shared[1]):
                        self._callbacks.ended(runs[index])
        finally:
            os.close(interrupt)
            pool.shutdown()
            os.close(interruption)
            if logs and (shared := logs.shared_file()):
                self._begin_again(runs, *shared)
        for index in going.values():  # those that ended just before they were interrupted
            if runs[index].state in ("done", "diverged"):
                self._callbacks.ended(runs[index])

    def _relay(self) -> None:
        with suppress(queue.Empty):
            self._inbox.get(timeout=_CHECK_SECONDS)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _begin_again(self, runs: Sequence[PlannedRun], path: str, readers: set[int]) -> None:
        for index in readers:
            runs[index].discard()
        self._callbacks.notify(
            f"the app reads {path}, which another run may have written meanwhile, so those runs "
            "begin again, and the rest go one at a time"
        )


class _RunObserver(Observer):
    """Hands a run's events to the sweep's thread. Its folder has all that is dropped here."""

    def __init__(
        self, run: PlannedRun, callbacks: RunCallbacks, post: Callable[[Callable[[], object]], None]
    ) -> None:
        self._run, self._callbacks, self._post = run, callbacks, post

    def progressed(self, progress: Progress) -> None:
        self._post(partial(self._callbacks.progressed, self._run, progress))

    def client_failed(self, failure: Failure) -> None:
        if failure.cause not in ("dropout", "screened") and not failure.retried:
            text = "some calls to clients have failed; umbel report shows why"
            self._post(partial(self._callbacks.warned, self._run, text))

    def noticed(self, notice: Notice) -> None:
        if notice.is_warning:
            self._post(partial(self._callbacks.warned, self._run, notice.text))

    def printed(self, text: str) -> None:
        """The lines of several runs would be mixed."""
