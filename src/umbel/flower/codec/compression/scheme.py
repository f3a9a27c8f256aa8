"""The values of `--compress`. `umbel --help` imports this file, so it imports nothing heavy."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

from umbel.errors import InputError

_TOP = re.compile(r"top([0-9]{1,3}(?:\.[0-9]{1,6})?)%")


class CompressionScheme(NamedTuple):
    """How a client compresses its update."""

    bits: int
    """The size of each value that is sent."""
    top_percent: Decimal | None = None
    """The share of the values that is sent, if not all are."""

    @classmethod
    def parse(cls, text: object, flag: str = "--compress") -> "CompressionScheme":
        """Read "8bit", "4bit" or a share such as "top5%"."""
        name = text.strip().lower() if isinstance(text, str) else ""
        if name in ("8bit", "4bit"):
            return cls(int(name[0]))
        if (match := _TOP.fullmatch(name)) and 0 < Decimal(match[1]) <= 100:
            return cls(8, Decimal(match[1]).normalize())
        raise InputError(
            f'{flag} is "{text}"; give 8bit, 4bit, or the share of an update to send, above 0 '
            "and up to 100, as in top5%"
        )

    def __str__(self) -> str:
        return f"top{self.top_percent:f}%" if self.top_percent else f"{self.bits}bit"

    @property
    def is_sparse(self) -> bool:
        """Whether only the largest values are sent, and the client keeps the rest for later."""
        return self.top_percent is not None

    def kept_of(self, count: int) -> int:
        """How many of `count` values are sent."""
        return math.ceil(count * self.top_percent / 100) if self.top_percent else count


class CallCompression(NamedTuple):
    """What a client is told about the compression of one call."""

    scheme: CompressionScheme
    generation: int = 0
    """The client forgets a residual that it has kept under another generation."""
