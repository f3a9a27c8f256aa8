"""The results of `umbel split` as JSON."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any


def print_json(result: object) -> None:
    """A result's public fields. The plan inside another result is left to `--out`."""
    print(json.dumps(result, default=_plain, allow_nan=False))


def _plain(value: Any) -> object:
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.name.lstrip("_") != "plan"]
        return {name: getattr(value, name) for name in names}
    return str(value) if isinstance(value, Path) else value.tolist()
