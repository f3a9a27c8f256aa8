"""A process for each mote, with UDP on loopback as the radio."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

from umbel.errors import RunError
from umbel.splitting.runtime import udp_mote
from umbel.splitting.runtime.mote_config import AnyMoteConfig, MoteReport, OutgoingPacket
from umbel.splitting.runtime.radio import MoteRadio

MAX_PROCESSES = 64


class UdpRadio(MoteRadio):
    """Runs the sink in this process, and each mote in a child process.

    Pipes bring each child its configuration, and carry its reports back.
    """

    def __init__(
        self, configs: Sequence[AnyMoteConfig], names: Sequence[str], loss: float, seed: int
    ) -> None:
        super().__init__(configs, names)
        try:
            self._endpoint = udp_mote.UdpEndpoint(self.sink, None, loss, seed)
        except OSError as error:
            raise RunError(
                f"cannot broadcast on loopback ({error.strerror}); use --radio memory"
            ) from None
        self.processes: list[subprocess.Popen[bytes]] = []
        try:
            self._launch(configs[:-1], loss, seed)
        except BaseException:
            self.close()
            raise

    def reports(self) -> list[MoteReport]:
        """Return the report of each mote, and then that of the sink."""
        return [
            *(self._call(number, None) for number in range(len(self.processes))),
            self.sink.report(),
        ]

    def close(self) -> None:
        """Kill the motes' processes, and close the sink's sockets."""
        for process in self.processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
        self._endpoint.close()

    def _launch(self, configs: Sequence[AnyMoteConfig], loss: float, seed: int) -> None:
        for _ in configs:
            self.processes.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", udp_mote.__name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            )
        for config in configs:
            self._call(config.number, (config, self._endpoint.channel, loss, seed))

    def _call(self, number: int, message: object) -> MoteReport:
        process = self.processes[number]
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            report: MoteReport = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise self._stopped(number) from None
        return report

    def _deliver(self, outgoing: list[OutgoingPacket]) -> None:
        self._endpoint.send(outgoing)
        self._endpoint.listen()

    def _time_out(self) -> list[OutgoingPacket]:
        for number, process in enumerate(self.processes):
            if process.poll() is not None:
                raise self._stopped(number)
        return self.sink.time_out()

    def _stopped(self, number: int) -> RunError:
        return RunError(
            f"the process of {self._names[number]} ended with status "
            f"{self.processes[number].wait()}, so there is no answer; run it again"
        )
