"""`--csv`: exports the rounds of runs, with an app's text escaped so that it is never a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence

from umbel.errors import InputError
from umbel.report.runs.run import SIMULATED, RunData
from umbel.report.runs.seeds import CONFIG_PREFIX, differing_settings, typed
from umbel.simulation.sweeps.results import VariedValues

MAX_CELLS = 100_000_000

_HEADINGS = (
    "run",
    "round",
    "elapsed_seconds",
    "wall_seconds",
    "simulated_seconds",
    "clients",
    "participants",
    "failed",
    "late",
    "download_bytes",
    "upload_bytes",
    "aggregator",
    "seed",
)
# A spreadsheet that expects semicolons or tabs begins a new cell there, and at a line's end.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def to_csv(runs: Sequence[RunData]) -> bytes:
    """Return a CSV file with a row for each round and a column for each metric."""
    return encode_csv(_rows(runs))


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return a CSV file of these rows."""
    stream = io.StringIO()
    csv.writer(stream).writerows(map(csv_cell, row) for row in rows)
    text = stream.getvalue()
    # Excel needs a byte order mark to read UTF-8. It trips other readers, so ASCII gets none.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")


def _rows(runs: Sequence[RunData]) -> Iterator[list[object]]:
    metrics = list(dict.fromkeys(metric for run in runs for metric in run.metrics))
    initial = ((s, name) for run in runs for s, values in run.initial.items() for name in values)
    metrics = list(dict.fromkeys([*metrics, *initial]))
    rounds = sum(len(run.rounds) for run in runs)
    if rounds * len(metrics) > MAX_CELLS:  # as when metrics are named after their round
        raise InputError(
            f"--csv would have {rounds:,} rounds of {len(metrics):,} metrics, and the most is "
            f"{MAX_CELLS:,} cells; leave it out, and read events.jsonl"
        )
    settings = _settings(runs)
    keys = list(dict.fromkeys(key for each in settings for key in each))
    names = [f"{source}.{name}" for source, name in metrics]
    taken = {*_HEADINGS, *names}
    yield [*_HEADINGS, *(f"setting.{key}" if key in taken else key for key in keys), *names]
    for run, own in zip(runs, settings, strict=True):
        described = [run.seed, *map(own.get, keys)]
        if run.initial:
            nothing = [0, 0, 0, 0 if run.clock == SIMULATED else None, 0, 0, 0, 0, 0, 0, None]
            values = (run.initial.get(source, {}).get(name) for source, name in metrics)
            yield [run.label, *nothing, *described, *values]
        for line, elapsed in zip(run.rounds, run.elapsed_seconds, strict=True):
            yield [
                run.label,
                line.round,
                round(elapsed, 9),
                line.wall_seconds,
                line.simulated_seconds,
                len(line.clients),
                len(line.participants),
                line.failed,
                len(line.late),
                line.download_bytes,
                line.upload_bytes,
                line.aggregator,
                *described,
                *(line.metrics.get(source, {}).get(name) for source, name in metrics),
            ]


def _settings(runs: Sequence[RunData]) -> list[VariedValues]:
    """What tells each run from the others, and then the rest of its run config."""
    settings = differing_settings(runs)
    for run, own in zip(runs, settings, strict=True):
        for name, value in run.settings.items():
            if name.startswith(CONFIG_PREFIX):
                key = name.removeprefix(CONFIG_PREFIX)
                own.setdefault(key, typed(value))
    return settings


def csv_cell(value: object) -> object:
    """Return a value for `csv.writer`, with any text escaped so that it is never a formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", value.replace("\0", "\\x00"))
    return value
