"""Quantities as people type and read them."""

import re
from decimal import Decimal

from umbel.errors import InputError

MB = 10**6

_SIZE = re.compile(
    r"(?P<number>(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?)\s*((?P<prefix>[kmgt])(?P<binary>i)?)?b?",
    re.IGNORECASE | re.ASCII,
)


def parse_bytes(size: int | str, name: str) -> int:
    """Read a size such as `3GB` or `512 MiB`. A bare number is bytes.

    `name` is the flag or key that the size was given for, and goes into the error.
    """
    if match := _SIZE.fullmatch(" ".join(str(size).split())):
        power = " kmgt".index((match["prefix"] or " ").lower())
        unit = (1024 if match["binary"] else 1000) ** power
        if count := int(Decimal(match["number"]) * unit):
            return count
    raise InputError(f'{name} is "{size}"; give a size above zero, such as "3GB" or "512 MiB"')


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
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {int(seconds % 60)} s"


def format_count(count: int, noun: str) -> str:
    """Write `1 client` or `1,000 clients`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
