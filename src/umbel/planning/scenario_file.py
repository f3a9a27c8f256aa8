"""Validates the settings of a scenario, from a TOML file and from flags.

This module imports pydantic, so `umbel --help` must not import it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from umbel.cocoa.config import parse_gamma
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.fleet.devices import snr_both_ways
from umbel.formats import check_format, read_toml
from umbel.planning.scenario import CHANNELS, MAX_DEVICES, MAX_EXAMPLES, flag_of
from umbel.units import parse_bits, parse_choice, parse_count, parse_hertz, parse_number
from umbel.validation import Decibels, InputModel, Seconds, SecondsOrZero, parsed_by, validate

FORMAT_VERSION = 1

_Bits = Annotated[float | None, parsed_by(parse_bits)]
_BitsOrZero = Annotated[float | None, parsed_by(parse_bits, allow_zero=True)]
_Accuracy = Annotated[float | None, parsed_by(parse_number, below=1)]


class ScenarioTable(InputModel):
    """A field is named as in `Scenario`, which holds the defaults. Its alias is the user's key."""

    channel: Annotated[str | None, parsed_by(parse_choice, choices=CHANNELS)] = None
    coherence_seconds: Seconds | None = Field(None, alias="coherence")
    examples: Annotated[int | None, parsed_by(parse_count, maximum=MAX_EXAMPLES)] = None
    example_bits: _BitsOrZero = Field(None, alias="example_size")
    update_bits: _Bits = Field(None, alias="update_size")
    model_bits: _Bits = Field(None, alias="model_size")
    bandwidth_hz: Annotated[float | None, parsed_by(parse_hertz)] = Field(None, alias="bandwidth")
    snr: Decibels | None = None
    snr_up_db: Decibels | None = Field(None, alias="snr_up")
    snr_down_db: Decibels | None = Field(None, alias="snr_down")
    regularization: Annotated[float | None, parsed_by(parse_number)] = None
    gamma: Annotated[float | None, parsed_by(parse_gamma)] = None
    local_accuracy: _Accuracy = None
    gap: _Accuracy = None
    compute_cost_seconds: SecondsOrZero | None = Field(None, alias="compute_cost")
    max_devices: Annotated[int | None, parsed_by(parse_count, maximum=MAX_DEVICES)] = None


def read_fields(file: File | None, settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the `Scenario` fields that the user gave. `settings` override the file."""
    flags = validate(ScenarioTable, settings, "the settings", name_key=flag_of)
    stored = _read_file(user_path(file, "the scenario")) if file else {}
    return stored | snr_both_ways(flags.given_fields())


def check_swept_value(key: str, text: str) -> None:
    """Refuse a value of `--sweep` that its setting cannot take."""
    validate(ScenarioTable, {key: text}, "--sweep", name_key=lambda key: f"{key} in --sweep")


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
    return snr_both_ways(validate(ScenarioTable, table, file).given_fields())
