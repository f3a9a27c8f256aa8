"""The folder that keeps one run. docs/run-folder.md describes the format."""

import itertools
import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from umbel.errors import InputError, RunError

FORMAT_VERSION = 1
DEFAULT_PARENT = Path("umbel-runs")

_MANIFEST = "run.json"
_EVENTS = "events.jsonl"
_PROFILES = "profiles.jsonl"
_LOG = "app.log"
_WEIGHTS = "weights.safetensors"
_PARTIAL_WEIGHTS = "weights.partial"


def to_json(value: object, indent: int | None = None) -> str:
    """Write strict JSON, in which NaN and infinity are null."""
    return json.dumps(_finite(value), default=str, indent=indent)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, slots=True)
class RunFolder:
    """Reads and writes the files of one run."""

    path: Path

    @classmethod
    def create(cls, out: Path | None, app: str, manifest: Mapping[str, object]) -> Self:
        """Claim `out`, or else a new folder named after the app and the time."""
        try:
            path = out or _new_directory(app)
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise FileExistsError
            # Exclusive creation settles a race between two runs for one folder.
            with (path / _MANIFEST).open("x", encoding="utf-8") as file:
                file.write(to_json({"format": FORMAT_VERSION, **manifest}, indent=2) + "\n")
        except FileExistsError:
            raise InputError(
                f"{out or DEFAULT_PARENT} exists already, and a run overwrites nothing; "
                "give --out a new or an empty folder"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot write to {out or DEFAULT_PARENT}: {error.strerror}; "
                "give --out another folder"
            ) from None
        return cls(path.absolute())

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open an earlier run."""
        manifest = path / _MANIFEST
        try:
            version = json.loads(manifest.read_bytes())["format"]
        except OSError as error:
            raise InputError(
                f"{path} is not a run folder: cannot read {_MANIFEST} in it ({error.strerror})"
            ) from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{manifest} is damaged: it gives no format version") from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{manifest} has format {version!r}, and this Umbel reads format "
                f"{FORMAT_VERSION}; upgrade Umbel"
            )
        return cls(path.absolute())

    @property
    def weights_path(self) -> Path:
        """Where the final weights are, once there are any."""
        return self.path / _WEIGHTS

    @property
    def profiles_path(self) -> Path:
        """Where the profiles are, once there are any."""
        return self.path / _PROFILES

    def add_event(self, name: str, fields: Mapping[str, object]) -> None:
        """Record that something happened."""
        self._append(_EVENTS, (to_json({"event": name, **fields}) + "\n").encode())

    def add_profiles(self, records: Iterable[Mapping[str, object]]) -> None:
        """Record what client calls used."""
        self._append(_PROFILES, "".join(json.dumps(record) + "\n" for record in records).encode())

    def add_log(self, output: bytes) -> None:
        """Record what the app printed."""
        self._append(_LOG, output)

    def save_weights(self, safetensors: bytes) -> None:
        """Store the final weights, whole or not at all."""
        partial = self.path / _PARTIAL_WEIGHTS
        with self._writing(_WEIGHTS):
            partial.write_bytes(safetensors)
            partial.replace(self.weights_path)

    def profiles(self) -> Iterator[tuple[int, Any]]:
        """Each record of the profiles with its line number."""
        try:
            with self.profiles_path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, line in enumerate(file, start=1):
                    try:
                        if line.strip():
                            yield number, json.loads(line)
                    except ValueError:
                        if line.endswith("\n"):  # else the run was killed while it wrote this
                            raise InputError(
                                f"{self.profiles_path}, line {number}: this is not JSON; "
                                "mend or delete the line"
                            ) from None
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"cannot read {self.profiles_path}: {error.strerror}") from None

    def tidy(self) -> None:
        """Remove what a write that was cut short has left."""
        (self.path / _PARTIAL_WEIGHTS).unlink(missing_ok=True)

    def discard_if_unused(self) -> bool:
        """Take back the folder of a run that was refused, and say so, unless it holds results."""
        if (self.path / _EVENTS).exists() or self.profiles_path.exists():
            return False
        for name in (_MANIFEST, _LOG):
            (self.path / name).unlink(missing_ok=True)
        if self.path.parent.name == DEFAULT_PARENT.name:
            with suppress(OSError):  # there are other files, or other runs
                self.path.rmdir()
                self.path.parent.rmdir()
        return True

    def _append(self, name: str, data: bytes) -> None:
        if data:
            with self._writing(name), (self.path / name).open("ab") as file:
                file.write(data)

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write {self.path / name}: {error.strerror}") from None


def _new_directory(app: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", app)[:64] + time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    while True:
        path = DEFAULT_PARENT / next(names)
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
