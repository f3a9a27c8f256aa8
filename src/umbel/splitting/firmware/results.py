"""The public result of `export_split`."""

from dataclasses import dataclass, field
from pathlib import Path

from umbel.splitting.plan.results import NOT_IN_JSON, SplitPlan


@dataclass(frozen=True, slots=True, kw_only=True)
class Firmware:
    """A folder of C."""

    folder: Path
    files: tuple[str, ...]
    plan: SplitPlan = field(repr=False, metadata=NOT_IN_JSON)
    """With flash and RAM for the precision that was exported."""
    agreement: float | None
    """For int8 and two or more outputs: the share of examples with the same best output."""
    largest_error: float | None
    """For int8: against the float network, before any softmax."""
    remarks: tuple[str, ...]
