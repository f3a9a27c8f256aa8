"""The folder that keeps one run. docs/run-folder.md describes the format."""

import itertools
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Self

from umbel.errors import InputError
from umbel.files import RECORD
from umbel.formats import check_format, read_json
from umbel.runs.blobs import sha256_of
from umbel.runs.disk import PARTIAL_SUFFIX, append, write_atomically, writing
from umbel.runs.jsonl import read_lines

FORMAT_VERSION = 1
DEFAULT_PARENT = Path("umbel-runs")

_MANIFEST = "run.json"
_EVENTS = "events.jsonl"
_PROFILES = "profiles.jsonl"
_LOG = "app.log"
_WEIGHTS = "weights.safetensors"
_LOCK_SECONDS = 2.0  # the processes of a run that was killed may need a moment to go


def to_json(value: object, indent: int | None = None) -> str:
    """Serialise a value as strict JSON, in which NaN and infinity become null.

    A dataclass becomes an object of its fields, except those whose metadata has `json=False`.
    """
    return json.dumps(_plain(value), default=str, indent=indent)


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if is_dataclass(value):
        names = (field.name for field in fields(value) if field.metadata.get("json", True))
        return {name: _plain(getattr(value, name)) for name in names}
    if hasattr(value, "dtype") and hasattr(value, "tolist"):
        # Integers need no check for NaN, and a plan has millions of them.
        is_integer = getattr(value.dtype, "kind", None) in ("i", "u")
        return value.tolist() if is_integer else _plain(value.tolist())
    return value


@dataclass(frozen=True, slots=True)
class RunFolder:
    """Reads and writes the files of one run."""

    path: Path

    @classmethod
    @contextmanager
    def claim(
        cls, out: Path | None, app: str, *, resume: bool = False
    ) -> Iterator[tuple[Self, int]]:
        """Lock the folder `out` for one run, or else a new folder named after the app and the time.

        Yields the folder and a file descriptor. The lock lasts while any process holds that.
        """
        try:
            path = out or new_directory(app)
            path.mkdir(parents=True, exist_ok=True)
            is_resuming = resume and (path / _MANIFEST).exists()
            if not is_resuming and any(path.iterdir()):
                raise FileExistsError
            # Exclusive creation settles a race between two runs for one folder.
            flags = os.O_RDWR if is_resuming else os.O_RDWR | os.O_CREAT | os.O_EXCL
            lock = os.open(path / _MANIFEST, flags, 0o666)
        except FileExistsError:
            is_run = out and (out / _MANIFEST).exists()
            raise InputError(
                f"{out or DEFAULT_PARENT} exists already, and a run overwrites nothing; "
                "give --out a new or an empty folder"
                + (", or add --resume to go on with the run in it" if is_run else "")
            ) from None
        except OSError as error:
            raise unwritable(out, error) from None
        try:
            lock_folder(lock, path)
            yield cls(path.absolute()), lock
        finally:
            os.close(lock)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open the folder of an earlier run, after checking its manifest."""
        cls(path).manifest()
        return cls(path.absolute())

    @property
    def weights_path(self) -> Path:
        """The file of the final weights, which exists once the run has ended."""
        return self.path / _WEIGHTS

    @property
    def manifest_path(self) -> Path:
        """The file that describes the run. A running process holds a lock on it."""
        return self.path / _MANIFEST

    @property
    def events_path(self) -> Path:
        """The log of events, which is created with its first record."""
        return self.path / _EVENTS

    @property
    def profiles_path(self) -> Path:
        """The log of the client calls' profiles, which is created with its first record."""
        return self.path / _PROFILES

    @property
    def checkpoints_path(self) -> Path:
        """The folder of the checkpoints, which is created with the first of them."""
        return self.path / "checkpoints"

    @property
    def tensorboard_path(self) -> Path:
        """The folder of the events for TensorBoard, if the run writes them."""
        return self.path / "tensorboard"

    @property
    def calibration_path(self) -> Path:
        """The file with this machine's training time per example, once that is measured."""
        return self.path / "calibration.json"

    @property
    def is_blank(self) -> bool:
        """Whether the folder holds nothing but the empty manifest that `claim` creates.

        A script may have printed something before its first simulation, which does not count.
        """
        files = [path for path in self.path.iterdir() if path.name != _LOG]
        return [(path.name, path.stat().st_size) for path in files] == [(_MANIFEST, 0)]

    @property
    def is_claimed(self) -> bool:
        """Whether a process is running in the folder. A concurrent `claim` waits for this check."""
        with suppress(OSError, ImportError), self.manifest_path.open("rb") as file:
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def write_manifest(self, manifest: Mapping[str, object]) -> None:
        """Write the manifest in place. A rename would lose the lock that is held on the file."""
        text = to_json({"format": FORMAT_VERSION, **manifest}, indent=2) + "\n"
        with writing(self.manifest_path), self.manifest_path.open("r+b", 0) as file:
            old = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
            try:
                rest = memoryview(text.encode().ljust(len(old)))  # so that one write replaces all
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except BaseException:
                file.truncate(len(old))
                os.pwrite(file.fileno(), old, 0)
                raise

    def manifest(self) -> dict[str, Any]:
        """Read the manifest, and check its format version."""
        file = self.manifest_path
        try:
            manifest: dict[str, Any] = read_json(file, RECORD)
            version = manifest["format"]
        except InputError as error:
            raise InputError(f"{self.path} is not a run folder: {error}") from None
        except ValueError as error:
            raise InputError(f"{file} is damaged: {error}") from None
        except (KeyError, TypeError):
            raise InputError(f"{file} is damaged: it gives no format version") from None
        check_format(version, FORMAT_VERSION, file)
        for key in ("app", "settings"):
            if not isinstance(manifest.get(key, {}), dict):
                raise InputError(f'{file} is damaged: its "{key}" is not an object')
        return manifest

    def add_event(self, name: str, fields: Mapping[str, object]) -> None:
        """Append an event to the log of events."""
        self._append(_EVENTS, (to_json({"event": name, **fields}) + "\n").encode())

    def add_profiles(self, records: Iterable[Mapping[str, object]]) -> None:
        """Append the profiles of some client calls to their log."""
        self._append(_PROFILES, "".join(json.dumps(record) + "\n" for record in records).encode())

    def add_log(self, output: bytes) -> None:
        """Append the app's output to its log."""
        self._append(_LOG, output)

    def save_weights(self, safetensors: bytes) -> None:
        """Write the final weights atomically."""
        write_atomically(self.weights_path, [safetensors])

    def weights_sha256(self) -> str | None:
        """The hash of the final weights, if there are any."""
        with suppress(OSError), self.weights_path.open("rb") as file:
            return sha256_of(file)
        return None

    def events(self) -> Iterator[dict[str, Any]]:
        """Read the events, up to the first that a crash has damaged."""
        return (line.record for line in read_lines(self.events_path, stops_at_crash=True))

    def profiles(self) -> Iterator[tuple[int, Any]]:
        """Read the profiles, each with its line number."""
        return ((line.number, line.record) for line in read_lines(self.profiles_path))

    def rewind(self, last_round: int, *, is_trained: bool) -> None:
        """Truncate the events and the profiles after `last_round`, to resume from there.

        If the next round `is_trained` already, the records of that training are kept too.
        """
        kept_bytes = dict.fromkeys([self.events_path, self.profiles_path], 0)
        for path in kept_bytes:
            for _, end, record in read_lines(path, stops_at_crash=True):
                kind = record.get("message_type") or record.get("event", "")
                is_training = kind == "notice" or kind.startswith("train")
                last_kept = last_round + 1 if is_trained and is_training else last_round
                if kind == "end" or record.get("round", 0) > last_kept:
                    break
                kept_bytes[path] = end or kept_bytes[path]
        # Neither file is truncated until both have been read without an error.
        for path, size_bytes in kept_bytes.items():
            with writing(path), suppress(FileNotFoundError):
                os.truncate(path, size_bytes)

    def remove_partial_files(self) -> None:
        """Delete what interrupted writes have left, and clients' states that no checkpoint has."""
        if not any(self.checkpoints_path.glob("*.json")):
            shutil.rmtree(self.checkpoints_path, ignore_errors=True)
        for path in (self.weights_path, self.calibration_path):
            path.with_suffix(PARTIAL_SUFFIX).unlink(missing_ok=True)
        for path in self.checkpoints_path.glob(f"*{PARTIAL_SUFFIX}"):
            path.unlink()

    def discard_if_unused(self) -> bool:
        """Delete a refused run's files, unless it has results. Returns whether they are deleted."""
        has_results = any(event.get("event") in ("round", "failure") for event in self.events())
        if has_results or self.profiles_path.exists() or self.checkpoints_path.exists():
            return False
        for name in (_MANIFEST, _LOG, _EVENTS):
            (self.path / name).unlink(missing_ok=True)
        if self.path.parent.name == DEFAULT_PARENT.name:
            with suppress(OSError):  # there are other files, or other runs
                self.path.rmdir()
                self.path.parent.rmdir()
        return True

    def _append(self, name: str, data: bytes) -> None:
        if data:
            append(self.path / name, data)


def unwritable(out: Path | None, error: OSError) -> InputError:
    """The error for a folder that cannot be made or written: `out`, or else the default one."""
    return InputError(
        f"cannot write to {out or DEFAULT_PARENT}: {error.strerror}; give --out another folder"
    )


def lock_folder(fd: int, path: Path) -> None:
    """Take the exclusive lock on the file `fd`, which stands for the folder `path`."""
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise InputError(
                    f"another process is running in {path}; let it finish, or stop it first"
                ) from None
            time.sleep(0.05)
        except OSError as error:
            if os.fstat(fd).st_size == 0:
                return None  # the file system has no locks, but this process created the file
            raise InputError(
                f"cannot lock {path}: {error.strerror}; copy it to a local disk, and resume there"
            ) from None


def new_directory(app: str) -> Path:
    """Create a folder that is named after the app and the time."""
    stem = re.sub(r"[^\w-]+", "-", app)[:64] + time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    while True:
        path = DEFAULT_PARENT / next(names)
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
