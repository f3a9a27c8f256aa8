"""Parses the settings that several commands of `umbel split` share, before any work is done."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Literal, cast, get_args

from umbel.errors import InputError
from umbel.splitting.packets import MAX_PACKET_BYTES, MIN_PACKET_BYTES
from umbel.units import parse_bytes, parse_choice, whole_number

Sensors = int | str | Mapping[Any, str | Iterable[int]]
Precision = Literal["float", "int8"]
ObjectiveName = Literal["values", "bytes", "time", "energy"]


def parse_non_negative(value: object, flag: str, maximum: float = 10**6) -> float:
    """Return `value` as a float, or raise `InputError` if it is not from zero to `maximum`."""
    if isinstance(value, Real) and 0 <= float(value) <= maximum:
        return float(value)
    raise InputError(f"{flag} is {value}; give a number from 0 to {maximum:,}")


def parse_precision(word: str) -> Precision:
    """Parse --precision, the type of the numbers on the nodes."""
    return "int8" if parse_choice(word, "--precision", ("float", "int8")) == "int8" else "float"


def parse_objective(word: str) -> ObjectiveName:
    """Parse --objective, what the search minimises."""
    return cast(ObjectiveName, parse_choice(word, "--objective", get_args(ObjectiveName)))


def is_owner_protocol(protocol: str) -> bool:
    """Parse --protocol. Returns whether each neuron has one owner that adds it up."""
    return parse_choice(protocol, "--protocol", ("direct", "owner")) == "owner"


def parse_memory_weight(value: float) -> float:
    """Parse --memory-weight. It is rounded to six places, since CP-SAT needs it as a fraction."""
    return round(parse_non_negative(value, "--memory-weight"), 6)


def parse_imbalance(value: float | str | None) -> float | None:
    """Parse --imbalance: a share such as 0.03 or "3%", which may be above 1 or infinite."""
    if value is None:
        return None
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not share >= 0:
        raise InputError(f'--imbalance is "{value}"; give a share such as 0.03 or "3%", or "inf"')
    return share


def parse_counts(values: int | Iterable[int], flag: str, maximum: int) -> list[int]:
    """Parse one whole number or several. Returns them in rising order, without duplicates."""
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise InputError(f"{flag} is empty; give one number or more")
    return sorted({whole_number(value, flag, maximum=maximum) for value in listed})


def parse_packet_size(size: int | str) -> int:
    """Parse --packet-size, the payload of one radio packet, to bytes."""
    given = parse_bytes(size, "--packet-size")
    return whole_number(given, "--packet-size", MIN_PACKET_BYTES, MAX_PACKET_BYTES)


def parse_seed(seed: int) -> int:
    """Check that --seed is in the range that numpy accepts."""
    return whole_number(seed, "--seed", 0, 2**31)
