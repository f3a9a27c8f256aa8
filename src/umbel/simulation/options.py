"""The options of `umbel.simulate` and of `umbel simulate`.

To add one, declare it here, and read it from `settings.options` where it is needed. Its keyword,
its flag, its help and its entry in `run.json` follow from the declaration.
"""

import math
import re
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.flower.app.project import Overrides
from umbel.options import Option
from umbel.rounds.options import RoundOptions
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runtime.options import RUN_CONFIG, THREADS, VERBOSE
from umbel.units import parse_bytes, parse_choice, parse_number, parse_seconds, whole_number

MAX_CLIENTS = 100_000_000
DEFAULT_HOST_TIMEOUT_SECONDS = 3600.0

_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[\w:.]+\]):(?P<port>[0-9]{1,5})")


def _parse_cores(cores: float, flag: str) -> float:
    if not (isinstance(cores, int | float) and 0 < cores < math.inf):
        raise InputError(f"{flag} is {cores!r}; give a number above zero, such as 0.5")
    return cores


def _parse_ray_address(address: str, flag: str) -> str:
    match = _HOST_AND_PORT.fullmatch(address) if isinstance(address, str) else None
    if address != "auto" and not (match and 0 < int(match["port"]) < 1 << 16):
        raise InputError(
            f'{flag} is {address!r}; give "auto", or the head as HOST:PORT, such as '
            "10.0.0.1:6379, and run Umbel on one of the cluster's machines"
        )
    return address


@dataclass(frozen=True)
class SimulationOptions(RoundOptions):
    """All that the caller has asked for, checked. Sizes are read back in bytes."""

    app: File | None = None
    clients: Option[int | None, int | None] = Option(
        None,
        "How many clients there are. Client i has the partition-id i.",
        "N",
        partial(whole_number, maximum=MAX_CLIENTS),
        flag_type=int,
        default_text="the fleet's",
        affects_result=True,
    )
    _: KW_ONLY
    run_config: Option[Overrides | None, Overrides | None] = RUN_CONFIG
    seed: Option[int, int] = Option(
        0,
        "The same seed gives the same weights.",
        "S",
        partial(whole_number, minimum=0),
        flag_type=int,
        affects_result=True,
    )

    # The machine
    workers: Option[int | None, int | None] = Option(
        None,
        "The most clients that run at once, on each machine.",
        "N",
        whole_number,
        flag_type=int,
        default_text="as many as fit",
    )
    memory: Option[int | str | None, int | None] = Option(
        None,
        "The memory budget of all processes on each machine, such as 3GB.",
        "SIZE",
        parse_bytes,
        default_text="90% of what is free",
    )
    threads: Option[int, int] = THREADS
    client_cpus: Option[float | None, float | None] = Option(
        None,
        "The cores to set aside for a client.",
        "CORES",
        _parse_cores,
        flag_type=float,
        default_text="as measured",
    )
    client_memory: Option[int | str | None, int | None] = Option(
        None,
        "The memory to set aside for a client.",
        "SIZE",
        parse_bytes,
        default_text="as measured",
    )
    vram: Option[int | str | None, int | None] = Option(
        None,
        "The most memory to take of each GPU.",
        "SIZE",
        parse_bytes,
        default_text="what is free",
    )
    client_vram: Option[int | str | None, int | None] = Option(
        None, "The VRAM to set aside for a client.", "SIZE", parse_bytes, default_text="as measured"
    )
    backend: Option[str | None, str | None] = Option(
        None,
        "Where clients run: local or ray.",
        "NAME",
        partial(parse_choice, choices=("local", "ray")),
        default_text="local",
    )
    ray_address: Option[str | None, str | None] = Option(
        None,
        "The head of a Ray cluster, as HOST:PORT, or auto.",
        "ADDRESS",
        _parse_ray_address,
        default_text="a private cluster on this machine",
    )
    batching: Option[bool, bool] = Option(
        True, "Run umbel.batched's fit and train as plain loops.", affects_result=True
    )
    profiles: Option[File | None, Path | None] = Option(
        None,
        "An earlier run's folder, to start from what it measured.",
        "RUN",
        lambda path, flag: RunFolder.open(user_path(path, flag)).path,
    )
    profiling: Option[bool, bool] = Option(True, "Measure nothing, and take clients in order.")

    # The run folder
    out: Option[File | None, Path | None] = Option(
        None,
        "A new or empty folder for the run.",
        "RUN",
        user_path,
        default_text="a new one under umbel-runs/",
    )
    resume: Option[bool, bool] = Option(
        False, "Go on with the run in --out from its last checkpoint, or start it if there is none."
    )
    force: Option[bool, bool] = Option(
        False, "Resume from the last checkpoint unchecked, even if the code has changed."
    )
    checkpoints: Option[bool, bool] = Option(True, "Save only the final weights.")
    tensorboard: Option[bool, bool] = Option(
        False, "Write the metrics to RUN/tensorboard as they come, by round and by simulated time."
    )

    # Simulated time
    fleet: Option[File | None, File | None] = Option(
        None, "Time the run on this fleet file, latency matrix or preset.", "FILE"
    )
    unit: Option[str | None, str | None] = Option(
        None, "The unit of a latency matrix that does not say.", "ms|s", default_text="inferred"
    )
    example_time: Option[float | str | None, float | None] = Option(
        None,
        "The time to train on one example on a device of speed 1, such as 2ms.",
        "TIME",
        partial(parse_seconds, allow_zero=True),
        default_text="as measured on this machine",
        affects_result=True,
    )
    train_factor: Option[float | None, float | None] = Option(
        None,
        "Multiply each device's time to train on an example, as for more local epochs.",
        "FACTOR",
        parse_number,
        flag_type=float,
        default_text="1",
        affects_result=True,
    )
    evaluate_factor: Option[float | None, float | None] = Option(
        None,
        "Multiply each device's time to evaluate an example, as for a larger model.",
        "FACTOR",
        parse_number,
        flag_type=float,
        default_text="1",
        affects_result=True,
    )
    host_timeout: Option[float | str | None, float | None] = Option(
        None,
        "Stop the run if a client really runs for this long. The app's timeouts are simulated.",
        "TIME",
        parse_seconds,
        default_text="1h",
    )

    debug: Option[bool, bool] = Option(
        False,
        "Run the app in this process, one client at a time, for breakpoint() or an IDE. "
        "A client's exception stops the run there.",
    )
    verbose: Option[bool, bool] = VERBOSE
    observer: Observer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_fleet()
        conflicts = {
            "--ray-address has no use with --backend local; leave out one of them": (
                self.ray_address and self.backend == "local"
            ),
            "--debug runs clients in this process, so it has no use with Ray; leave out one": (
                self.debug and self.uses_ray
            ),
            "--profiles has no use with --no-profiling; leave out one of them": (
                self.profiles and not self.profiling
            ),
            "--client-vram is more than --vram; lower it": (
                (self.client_vram or 0) > (self.vram or math.inf)
            ),
            "--resume needs --out, with the folder of the run": self.resume and not self.out,
            "--resume has no use with --no-checkpoints; leave out one of them": (
                self.resume and not self.checkpoints
            ),
            "--force has no use without --resume; a run never overwrites another": (
                self.force and not self.resume
            ),
        }
        for message, applies in conflicts.items():
            if applies:
                raise InputError(message)

    @property
    def uses_ray(self) -> bool:
        """Whether clients run on Ray, which an address alone asks for too."""
        return self.backend == "ray" or self.ray_address is not None

    def _require_fleet(self) -> None:
        timed = {
            "--select latency": self.select if self.select == "latency" else None,
            "--max-latency": self.max_latency,
            "--deadline": self.deadline,
            "--over-select": self.over_select,
            "--move-above": self.move_above,
            "--example-time": self.example_time,
            "--train-factor": self.train_factor,
            "--evaluate-factor": self.evaluate_factor,
            "--host-timeout": self.host_timeout,
            "--unit": self.unit,
        }
        for flag, value in timed.items():
            if self.fleet is None and value is not None:
                raise InputError(
                    f"{flag} needs simulated devices; add --fleet, as in --fleet phones"
                )
