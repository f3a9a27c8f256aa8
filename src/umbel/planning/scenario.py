"""The parameters of the paper's model, read from a scenario file and from flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from umbel.cocoa.config import parse_gamma
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.fleet.values import Key, read_keys, snr_both_ways
from umbel.formats import check_format, read_toml
from umbel.units import (
    parse_bits,
    parse_choice,
    parse_count,
    parse_decibels,
    parse_hertz,
    parse_number,
    parse_seconds,
)

FORMAT_VERSION = 1
MAX_DEVICES = 100_000
MAX_EXAMPLES = 10**15


class ScenarioSettings(TypedDict, total=False):
    """The keys of a scenario, as Python's keywords. docs/plan.md explains them."""

    channel: str
    coherence: float | str
    examples: int | float | str
    example_size: float | str
    update_size: float | str
    model_size: float | str
    bandwidth: float | str
    snr: float | str
    snr_up: float | str
    snr_down: float | str
    regularization: float | str
    gamma: float | str
    local_accuracy: float | str
    gap: float | str
    compute_cost: float | str
    max_devices: int | str


@dataclass(frozen=True, slots=True, kw_only=True)
class Scenario:
    """The settings that a plan is made for. The defaults are the paper's, at 10 dB."""

    channel: str = "retransmit"
    coherence_seconds: float = 0.01
    examples: int = 10_000
    example_bits: float = 1e6
    update_bits: float = 1e5
    model_bits: float = 1e5
    bandwidth_hz: float = 1e7
    snr_up_db: float = 10.0
    snr_down_db: float = 10.0
    regularization: float = 0.01
    gamma: float | None = None
    """The weight of each device's update. None stands for 1/K."""
    local_accuracy: float = 0.01
    """A device makes 1 / local_accuracy passes over its examples in a round."""
    gap: float = 0.01
    compute_cost_seconds: float = 1e-6
    """The time to process one example once."""
    max_devices: int = 100


_accuracy = partial(parse_number, below=1)
KEYS = {
    "channel": Key("channel", partial(parse_choice, choices=("retransmit", "jensen", "blocks"))),
    "coherence": Key("coherence_seconds", parse_seconds),
    "examples": Key("examples", partial(parse_count, maximum=MAX_EXAMPLES)),
    "example_size": Key("example_bits", partial(parse_bits, allow_zero=True)),
    "update_size": Key("update_bits", parse_bits),
    "model_size": Key("model_bits", parse_bits),
    "bandwidth": Key("bandwidth_hz", parse_hertz),
    "snr": Key("snr", parse_decibels),
    "snr_up": Key("snr_up_db", parse_decibels),
    "snr_down": Key("snr_down_db", parse_decibels),
    "regularization": Key("regularization", parse_number),
    "gamma": Key("gamma", parse_gamma),
    "local_accuracy": Key("local_accuracy", _accuracy),
    "gap": Key("gap", _accuracy),
    "compute_cost": Key("compute_cost_seconds", partial(parse_seconds, allow_zero=True)),
    "max_devices": Key("max_devices", partial(parse_count, maximum=MAX_DEVICES)),
}


def flag_of(key: str) -> str:
    """Return the command-line flag of a setting."""
    return f"--{key.replace('_', '-')}"


def read_fields(file: File | None, settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the `Scenario` fields that the user gave. `settings` override the file."""
    fields = {KEYS[key].field: KEYS[key].parse(v, flag_of(key)) for key, v in settings.items()}
    stored = _read_file(user_path(file, "the scenario")) if file else {}
    return stored | snr_both_ways(fields)


def _read_file(file: Path) -> dict[str, Any]:
    if file.is_dir():
        raise InputError(
            f"{file} is a folder, not a scenario; for a Flower app, write --app {file}"
        )
    if file.is_file() and file.suffix.lower() in (".csv", ".tsv", ".libsvm", ".svm"):
        raise InputError(f"{file} is not a scenario; for examples, write --data {file}")
    document = read_toml(file)
    if "device" in document:
        raise InputError(f"{file} is a fleet, not a scenario; write --fleet {file}")
    check_format(document.pop("format", 1), FORMAT_VERSION, file)
    table = {key.replace("-", "_"): value for key, value in document.items()}
    if len(table) < len(document):
        raise InputError(f'{file} has a key twice, with "-" and with "_"; leave out one of them')
    return snr_both_ways(read_keys(table, KEYS, str(file)))
