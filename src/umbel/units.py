"""Parses quantities as people type them, and formats quantities for people to read.

Each parser takes a value and its `name`, which is the flag or key that the value was given for. If
the value is wrong, the parser raises an `InputError` that names it and gives an example.
"""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from umbel.errors import InputError

MB = 10**6

_QUANTITY = re.compile(
    r"(?P<number>([0-9]++\.?[0-9]*+|\.[0-9]++)([eE][+-]?[0-9]{1,4})?) ?(?P<unit>[^0-9 ]*+)"
)
_PREFIXES = {
    "": 1,
    **{letter: 1000**power for power, letter in enumerate("kmgt", start=1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("kmgt", start=1)},
}
_BYTES = {prefix + b: factor for prefix, factor in _PREFIXES.items() for b in ("", "b")}
_SECONDS: dict[str, int | Decimal] = {
    **dict.fromkeys(["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], Decimal("1e-6")),
    "ms": Decimal("1e-3"),
    **dict.fromkeys(["", "s", "sec"], 1),
    "min": 60,
    "h": 3600,
    "d": 86400,
}
_BITS_PER_SECOND = {
    prefix + unit: factor * bits
    for prefix, factor in _PREFIXES.items()
    for unit, bits in {"": 1, "bit": 1, "bit/s": 1, "bps": 1, "b/s": 1, "byte/s": 8}.items()
}
_BITS = {
    prefix + unit: factor * bits
    for prefix, factor in _PREFIXES.items()
    for unit, bits in {"": 1, "b": 1, "bit": 1, "bits": 1, "byte": 8, "bytes": 8}.items()
}
_HERTZ = {prefix + hz: _PREFIXES[prefix] for prefix in ("", *"kmgt") for hz in ("", "hz")}
_MAX_DECIBELS = 100
_SMALLEST, _LARGEST = Decimal("1e-300"), Decimal("1e300")  # well within a float


def _amount(text: object, name: str, units: Mapping[str, int | Decimal]) -> Decimal | None:
    """The quantity in its base unit, or None if it is not a number with one of these units."""
    match = _QUANTITY.fullmatch(" ".join(str(text).split()))
    if not (match and (factor := units.get(match["unit"].lower()))):
        return None
    if (number := Decimal(match["number"])) and not _SMALLEST <= number <= _LARGEST / factor:
        size = "small" if number < 1 else "large"
        raise InputError(f"{name} is too {size}; Umbel takes figures from 1e-300 to 1e300")
    return number * factor


def parse_bytes(size: object, name: str) -> int:
    """Read a size such as `3GB` or `512 MiB`. A bare number is bytes."""
    if count := int(_amount(size, name, _BYTES) or 0):
        return count
    raise InputError(f'{name} is "{size}"; give a size above zero, such as "3GB" or "512 MiB"')


def parse_seconds(time: object, name: str, *, allow_zero: bool = False) -> float:
    """Read a time such as `200ms` or `1.5 h`. A bare number is seconds."""
    seconds = _amount(time, name, _SECONDS)
    if seconds or (allow_zero and seconds == 0):
        return float(seconds)
    bound = "" if allow_zero else " above zero"
    raise InputError(f'{name} is "{time}"; give a time{bound}, such as "200ms" or "1.5s"')


def parse_rate(rate: object, name: str) -> float:
    """Read a rate such as `5Mbit/s` or `600 kB/s`, in bits per second. So is a bare number."""
    if bits := _amount(re.sub(r"B(/s|ps)\s*$", "byte/s", str(rate)), name, _BITS_PER_SECOND):
        return float(bits)
    raise InputError(f'{name} is "{rate}"; give a rate above zero, such as "5Mbit/s"')


def parse_bits(size: object, name: str, *, allow_zero: bool = False) -> float:
    """Read a size on a link, such as `100kbit` or `12 kB`. A bare number is bits."""
    bits = _amount(re.sub(r"B\s*$", "byte", str(size)), name, _BITS)
    if bits or (allow_zero and bits == 0):
        return float(bits)
    bound = "" if allow_zero else " above zero"
    raise InputError(f'{name} is "{size}"; give a size{bound}, such as "100kbit" or "12kB"')


def parse_hertz(band: object, name: str) -> float:
    """Read a bandwidth such as `10MHz`. A bare number is hertz."""
    if hertz := _amount(band, name, _HERTZ):
        return float(hertz)
    raise InputError(f'{name} is "{band}"; give a bandwidth above zero, such as "10MHz"')


def parse_decibels(level: object, name: str) -> float:
    """Read a ratio of powers such as `-3dB`. A bare number is decibels too."""
    text = str(level).strip().replace("\N{MINUS SIGN}", "-")
    decibels = _amount(re.sub(r"^[+-]", "", text), name, {"": 1, "db": 1})
    if decibels is not None and decibels <= _MAX_DECIBELS:
        return float(-decibels if text.startswith("-") else decibels)
    raise InputError(
        f'{name} is "{level}"; give decibels from -{_MAX_DECIBELS} to {_MAX_DECIBELS}, '
        'such as "10dB"'
    )


def parse_number(value: object, name: str, below: float = math.inf) -> float:
    """Read a plain number above zero."""
    if (number := _amount(value, name, {"": 1})) and float(number) < below:
        return float(number)
    span = "above zero" if below == math.inf else f"above 0 and below {below:g}"
    raise InputError(f'{name} is "{value}"; give a number {span}, such as 0.01')


def parse_count(value: object, name: str, maximum: int) -> int:
    """Read a count that may be written as `1e10`, `10k` or `10,000`."""
    text = re.sub(r"(?<=\d)[,_](?=\d{3}\b|\d{3}_)", "", str(value))
    count = _amount(text, name, {"": 1, "k": 10**3, "m": 10**6})
    if count and count == int(count) and count <= maximum:
        return int(count)
    raise InputError(f'{name} is "{value}"; give a whole number from 1 to {maximum:,}')


def parse_choice(word: object, name: str, choices: Sequence[str], **spellings: str) -> str:
    """Read one of `choices`. Each keyword maps another spelling to the choice that it means."""
    typed = str(word).strip().lower()
    if (choice := spellings.get(typed, typed)) in choices:
        return choice
    raise InputError(f'{name} is "{word}"; choose {", ".join(choices[:-1])} or {choices[-1]}')


def parse_share(share: object, name: str) -> float:
    """Read a share of a whole, such as `5%` or `0.05`."""
    fraction = _amount(share, name, {"": 1, "%": Decimal("0.01")})
    if fraction is not None and fraction <= 1:
        return float(fraction)
    raise InputError(f'{name} is "{share}"; give a share from 0 to 1, such as 0.05 or "5%"')


def parse_text(value: object, name: str) -> str:
    """Check that a value is text, and is not blank."""
    if isinstance(value, str) and value.strip():
        return value
    raise InputError(f"{name} is {value!r}; give some text, in quotes")


def whole_number(value: Any, name: str, minimum: int = 1, maximum: float = math.inf) -> int:
    """Check that a value is an integer, of Python's or of numpy's, within these bounds."""
    if hasattr(value, "__index__") and not isinstance(value, bool) and minimum <= value <= maximum:
        return operator.index(value)
    span = f"from {minimum} up" if maximum == math.inf else f"from {minimum} to {maximum:,}"
    raise InputError(f"{name} is {value!r}; give a whole number {span}")


def format_rate(bits_per_second: float) -> str:
    """Write a link's rate to three digits."""
    if bits_per_second == math.inf:
        return "unlimited"
    return format_bytes(bits_per_second).replace("B", "bit/s")


def format_hertz(hertz: float) -> str:
    """Write a bandwidth to three digits."""
    return format_bytes(hertz).replace("B", "Hz")


def format_bits(bits: float) -> str:
    """Write a size on a link to three digits."""
    return format_bytes(bits).replace("B", "bit")


def format_bytes(count: float) -> str:
    """Write a size to three digits, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_seconds(seconds: float) -> str:
    """Write a duration in the unit that suits it."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds >= 100 * 3600:
        days = seconds / 86400
        return f"{days:.3g} days" if days < 730 else f"{days / 365.25:.3g} years"
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {int(seconds % 60)} s"


def format_joules(joules: float) -> str:
    """Write an energy in the unit that suits it."""
    if joules < 0.0009995:
        return f"{joules * 1e6:.3g} \N{MICRO SIGN}J"
    return f"{joules * 1000:.3g} mJ" if joules < 0.9995 else f"{joules:,.1f} J"


def format_count(count: int, noun: str) -> str:
    """Write `1 client` or `1,000 clients`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_some(items: Sequence[object], limit: int = 5) -> str:
    """Write the first `limit` items of a list, and how many more there are."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + rest
