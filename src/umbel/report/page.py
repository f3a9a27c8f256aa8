"""Turns a page into one HTML file that holds its own scripts, and may load nothing."""

import base64
import hashlib
import json
from pathlib import Path

from umbel.errors import InputError
from umbel.extras import require
from umbel.files import user_path, write_new
from umbel.report.parts import Page
from umbel.runs.folder import to_json

_ASSETS = Path(__file__).with_name("assets")


def check_name(file: Path, flag: str) -> None:
    """Refuse a page that could not be written, whether or not the file is there."""
    require("plots", "plotly", "jinja2")
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{flag} is {file}; the name of a page ends in .html")
    if not user_path(file, flag).parent.is_dir():
        raise InputError(f"cannot write {file}: there is no folder {file.parent}")


def check_page(file: Path, flag: str = "--plot") -> None:
    """Refuse now what `write_page` would refuse after the work is done."""
    check_name(file, flag)
    if user_path(file, flag).exists():
        raise InputError(f"{file} exists already; give {flag} a new name")


def write_page(file: Path, page: Page, flag: str = "--plot") -> None:
    """Write a new page."""
    check_page(file, flag)
    write_new(file, render(page), flag)


def render(page: Page, generator: str = "umbel") -> str:
    """The whole file. `generator` goes into its first lines, to tell who wrote it."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies.update({"json.dumps_function": _json, "json.dumps_kwargs": {}})
    scripts = [get_plotlyjs(), (_ASSETS / "page.js").read_text(encoding="utf-8")]
    return environment.get_template("page.html").render(
        page=page, generator=generator, scripts=scripts, hashes=map(_hash, scripts)
    )


def _json(value: object) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:  # rare, and the walk that mends it is slow on a long table
        return to_json(value)


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
