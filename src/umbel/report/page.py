"""Renders a page as one HTML file that holds its own scripts and may load nothing else."""

import base64
import hashlib
import json
from pathlib import Path

from umbel.errors import InputError
from umbel.extras import require
from umbel.files import user_path, write_new
from umbel.report.parts import HtmlPage
from umbel.runs.folder import to_json

_ASSETS = Path(__file__).with_name("assets")


def check_page_name(file: Path, flag: str) -> None:
    """Refuse a name that does not end in .html, or whose folder does not exist."""
    require("plots", "plotly", "jinja2")
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{flag} is {file}; the name of a page ends in .html")
    if not user_path(file, flag).parent.is_dir():
        raise InputError(f"cannot write {file}: there is no folder {file.parent}")


def check_page(file: Path, flag: str = "--plot") -> None:
    """Refuse, before any work is done, a file that `write_page` would refuse afterwards."""
    check_page_name(file, flag)
    if user_path(file, flag).exists():
        raise InputError(f"{file} exists already; give {flag} a new name")


def write_page(file: Path, page: HtmlPage, flag: str = "--plot") -> None:
    """Write a page to a new file."""
    check_page(file, flag)
    write_new(file, render(page), flag)


def render(page: HtmlPage, generator: str = "umbel") -> str:
    """Return the HTML. `generator` goes into a meta tag, by which a report is recognised later."""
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
    except ValueError:  # NaN is rare, and to_json, which replaces it, is slow on a long table
        return to_json(value)


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
