"""The folder of a sweep: `sweep.json`, and a run folder for each setting and seed."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from umbel.errors import InputError
from umbel.files import RECORD
from umbel.flower.app.project import Value
from umbel.formats import check_format, read_json
from umbel.runs.disk import write_atomically, writing
from umbel.runs.folder import lock_folder, new_directory, to_json, unwritable
from umbel.simulation.sweeps.factors import Positive, Work, Works
from umbel.simulation.sweeps.results import VariedValues
from umbel.validation import validate

FORMAT_VERSION = 1
RECORD_NAME = "sweep.json"

_LOCK = ".lock"
_PLAIN_NAME = re.compile(r"\w[\w.=,+-]{0,99}", re.ASCII)


class WorkFactors(BaseModel):
    """The calibration of a sweep."""

    example_seconds: Positive | None = None
    """This machine's time to train on an example with the base config."""
    train: Works = {}
    evaluate: Works = {}

    def factors(self, key: str) -> tuple[float, float]:
        """How many times as long as the base config another takes to train, and to evaluate."""
        return self.train.get(key, Work()).factor, self.evaluate.get(key, Work()).factor


class ListedRun(BaseModel):
    """A run that the sweep has been asked for, whether or not it has begun."""

    settings: dict[str, Value | None]
    seed: Annotated[int, Field(ge=0)]
    folder: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.=,+-]*/seed-[0-9]+$")]
    error: str | None = None
    """Why it last failed, if it did so before it had a folder in which to say that."""


class SweepRecord(BaseModel):
    """The contents of `sweep.json`."""

    base: dict[str, Any]
    """The manifest of a run with the base config, and with the flags of the first run."""
    varied_flags: list[str] = []
    runs: Annotated[list[ListedRun], Field(min_length=1, fail_fast=True)]
    calibration: WorkFactors | None = None


@dataclass(frozen=True, slots=True)
class SweepFolder:
    """Reads and writes the record of one sweep."""

    path: Path

    @classmethod
    @contextmanager
    def claim(cls, out: Path | None, app: str) -> Iterator[Self]:
        """Lock the folder `out` for one sweep, or else a new folder that is named after the app."""
        try:
            path = out or new_directory(f"{app}-sweep")
            if path.exists() and not (path / RECORD_NAME).exists() and not _is_unused(path):
                raise InputError(
                    f"{path} exists already, and holds no sweep; "
                    "give --out a new or an empty folder"
                )
            path.mkdir(parents=True, exist_ok=True)
            lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise unwritable(out, error) from None
        try:
            lock_folder(lock, path)
            yield cls(path.absolute())
        finally:
            os.close(lock)

    @property
    def record_path(self) -> Path:
        """The file that lists the runs."""
        return self.path / RECORD_NAME

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder for a while. If the sweep is killed, the next one clears it up."""
        with writing(path := self.path / ".scratch"):
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def read(self) -> SweepRecord:
        """Read the record, and check it."""
        file = self.record_path
        try:
            stored = read_json(file, RECORD)
        except ValueError as error:
            raise InputError(f"{file} is damaged: {error}") from None
        if not (isinstance(stored, dict) and "format" in stored):
            raise InputError(f"{file} is damaged: it gives no format version")
        check_format(stored["format"], FORMAT_VERSION, file)
        return validate(SweepRecord, stored, file, advice="the file is damaged")

    def write(self, record: SweepRecord) -> None:
        """Replace the record atomically."""
        text = to_json({"format": FORMAT_VERSION, **record.model_dump()}, indent=2) + "\n"
        write_atomically(self.record_path, [text.encode()])


def storable(values: VariedValues) -> VariedValues:
    """A setting as JSON can hold it, with an infinity as text."""
    return {k: str(v) if isinstance(v, float) and math.isinf(v) else v for k, v in values.items()}


def identity_of(values: VariedValues) -> frozenset[tuple[str, Value | None]]:
    """What tells a setting from the others. The order of the keys does not, nor 1 from 1.0."""
    return frozenset(storable(values).items())


def describe_value(value: object) -> str:
    """A varied value as it is typed."""
    if isinstance(value, float) and abs(value) >= 1e6 and float(f"{value:g}") == value:
        return f"{value:g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def folder_name(values: VariedValues, taken: set[str]) -> str:
    """The name for a new setting's folder: its values, with a hash if that is no safe name.

    `taken` has the other settings' names in lower case, which some file systems do not tell apart.
    """
    name = ",".join(f"{key}={describe_value(value)}" for key, value in values.items()) or "base"
    if _PLAIN_NAME.fullmatch(name) and name.lower() not in taken:
        return name
    digest = hashlib.sha256(json.dumps(storable(values), sort_keys=True).encode()).hexdigest()
    # A value that needs this may be a URL with a password, so it is left out.
    plain = (pair for pair in name.split(",") if _PLAIN_NAME.fullmatch(pair) and "=" in pair)
    return f"{','.join(plain)[:80] or 'setting'}-{digest[:10]}"


def _is_unused(path: Path) -> bool:
    return path.is_dir() and {file.name for file in path.iterdir()} <= {_LOCK, "sweep.partial"}
