"""Bits of wording that several sections share."""

from collections.abc import Sequence

from umbel.units import format_some

FEW = 3


def brief(text: str, most: int = 200) -> str:
    """An app's text on one line, so that it cannot pass for a finding of its own."""
    line = " ".join(text[: 20 * most].split())
    return line if len(line) <= most else f"{line[: most - 1]}\N{HORIZONTAL ELLIPSIS}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Write `a, b and c`, or `a, b, c and 5 more`."""
    if not 1 < len(names) <= most:
        return format_some([brief(name, 60) for name in names[:most]] + list(names[most:]), most)
    *others, last = (brief(name, 60) for name in names)
    return f"{', '.join(others)} and {last}"


def few_clients(count: int) -> str:
    """One to FEW, to begin a sentence."""
    return ("One client", "Two clients", "Three clients")[count - 1]


def percent(share: float) -> str:
    """A share that never rounds to none or to all."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def figure(value: float | None) -> str:
    """A metric's value."""
    if value is None:
        return "not a number"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
