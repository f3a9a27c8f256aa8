"""A process for each mote, with UDP on loopback as the radio."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

from umbel.errors import RunError
from umbel.splitting.runtime import station
from umbel.splitting.runtime.parts import Brief, Outgoing, Report
from umbel.splitting.runtime.radio import Radio

MAX_PROCESSES = 64


class UdpRadio(Radio):
    """The sink is this process. A pipe gives each mote its brief, and brings back its report."""

    def __init__(
        self, briefs: Sequence[Brief], names: Sequence[str], loss: float, seed: int
    ) -> None:
        super().__init__(briefs, names)
        try:
            self._station = station.Station(self.sink, None, loss, seed)
        except OSError as error:
            raise RunError(
                f"cannot broadcast on loopback ({error.strerror}); use --radio memory"
            ) from None
        self.processes: list[subprocess.Popen[bytes]] = []
        try:
            self._launch(briefs[:-1], loss, seed)
        except BaseException:
            self.close()
            raise

    def reports(self) -> list[Report]:
        """Read out each mote, and then the sink."""
        return [
            *(self._call(number, None) for number in range(len(self.processes))),
            self.sink.report(),
        ]

    def close(self) -> None:
        """End the processes."""
        for process in self.processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
        self._station.close()

    def _launch(self, briefs: Sequence[Brief], loss: float, seed: int) -> None:
        for _ in briefs:
            self.processes.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", station.__name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            )
        for brief in briefs:
            self._call(brief.number, (brief, self._station.channel, loss, seed))

    def _call(self, number: int, message: object) -> Report:
        process = self.processes[number]
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            report: Report = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise self._stopped(number) from None
        return report

    def _carry(self, outgoing: list[Outgoing]) -> None:
        self._station.send(outgoing)
        self._station.listen()

    def _time_out(self) -> list[Outgoing]:
        for number, process in enumerate(self.processes):
            if process.poll() is not None:
                raise self._stopped(number)
        return self.sink.time_out()

    def _stopped(self, number: int) -> RunError:
        return RunError(
            f"the process of {self._names[number]} ended with status "
            f"{self.processes[number].wait()}, so there is no answer; run it again"
        )
