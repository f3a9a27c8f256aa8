"""Writes each call's profile to the run folder, and reads profiles back."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from umbel.errors import InputError
from umbel.profiling.profile import Profile
from umbel.runs.events import CallSummary
from umbel.runs.folder import RunFolder

_BATCH = 256


@dataclass(slots=True)
class _ProfileTotals:
    calls: int = 0
    seconds: float = 0.0
    cpu_load: float = 0.0
    ram_bytes: int = 0
    vram_bytes: int = 0


class ProfileLog:
    """Writes each call's profile to the run folder, and keeps totals for the summary."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._unwritten: list[dict[str, object]] = []
        self._totals: dict[str, _ProfileTotals] = defaultdict(_ProfileTotals)

    def add(self, client: int, message_type: str, profile: Profile, **context: object) -> None:
        """Record one call. `context` goes into its line as it is."""
        self._unwritten.append(
            {"client": client, "message_type": message_type, **context, **profile._asdict()}
        )
        self.count(message_type, profile)
        if len(self._unwritten) >= _BATCH:
            self.flush()

    def count(self, message_type: str, profile: Profile) -> None:
        """Add a call to the totals, without writing it."""
        totals = self._totals[message_type]
        totals.calls += 1
        totals.seconds += profile.wall_seconds
        totals.cpu_load += profile.cpu_load
        totals.ram_bytes = max(totals.ram_bytes, profile.peak_ram_bytes)
        totals.vram_bytes = max(totals.vram_bytes, profile.peak_vram_bytes or 0)

    def flush(self) -> None:
        """Write out the profiles that have been added."""
        records, self._unwritten = self._unwritten, []
        self._folder.add_profiles(records)

    def summaries(self) -> tuple[CallSummary, ...]:
        """One summary for each message type."""
        return tuple(
            CallSummary(
                message_type=message_type,
                calls=totals.calls,
                mean_seconds=totals.seconds / totals.calls,
                mean_cpu_load=totals.cpu_load / totals.calls,
                peak_ram_bytes=totals.ram_bytes,
                peak_vram_bytes=totals.vram_bytes or None,
            )
            for message_type, totals in self._totals.items()
        )


def read_profiles(folder: RunFolder) -> Iterator[tuple[int, str, Profile]]:
    """The client, message type and profile of each call of an earlier run."""
    for line, record in folder.profiles():
        try:
            yield _parse(record)
        except ValueError as error:
            raise InputError(
                f"{folder.profiles_path}, line {line}: {error}; mend or delete the line"
            ) from None


def _parse(record: Any) -> tuple[int, str, Profile]:
    if not isinstance(record, dict) or not isinstance(record.get("message_type"), str):
        raise ValueError('"message_type" is missing')
    values = {**Profile._field_defaults, **record}
    for key in ("client", *Profile._fields):
        value = values.get(key)
        optional = Profile._field_defaults.get(key, 0) is None
        is_amount = isinstance(value, int | float) and 0 <= value < math.inf
        if not is_amount and not (optional and value is None):
            raise ValueError(f'"{key}" must be a number from 0 up, not {value!r}')
    profile = Profile(*(values[key] for key in Profile._fields))
    return int(record["client"]), record["message_type"], profile
