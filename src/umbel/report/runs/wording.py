"""Formatting of names and numbers that several sections share."""

from collections.abc import Sequence

from umbel.units import format_some

MAX_NAMED_CLIENTS = 3


def one_line(text: str, limit: int = 200) -> str:
    """Shorten an app's text to one line, so that it cannot pass for a finding of its own."""
    line = " ".join(text[: 20 * limit].split())
    return line if len(line) <= limit else f"{line[: limit - 1]}\N{HORIZONTAL ELLIPSIS}"


def join_names(names: Sequence[str], limit: int = 3) -> str:
    """Write `a, b and c`, or `a, b, c and 5 more`."""
    if not 1 < len(names) <= limit:
        return format_some(
            [one_line(name, 60) for name in names[:limit]] + list(names[limit:]), limit
        )
    *others, last = (one_line(name, 60) for name in names)
    return f"{', '.join(others)} and {last}"


def few_clients(count: int) -> str:
    """Spell out a count of up to MAX_NAMED_CLIENTS, to begin a sentence."""
    return ("One client", "Two clients", "Three clients")[count - 1]


def percent(share: float) -> str:
    """Write a share as a percentage, without rounding it to 0% or 100%."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def format_metric(value: float | None) -> str:
    """Write a metric's value to about four digits."""
    if value is None:
        return "not a number"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
