"""`umbel.new`, which writes a new Flower app from a template."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from umbel.errors import InputError
from umbel.files import user_path
from umbel.flower.patches.versions import extra_app_sections
from umbel.units import parse_choice

_TEMPLATES = Path(__file__).with_name("templates")
_SHARED = "shared"  # files that all templates get, unless they have their own of the same name
_PACKAGE = "digits_app"  # the placeholder names of the package and the project in the templates
_PROJECT = "digits-app"


def new(directory: str | os.PathLike[str], template: str = "numpy") -> Path:
    """Write a working Flower app into a new or empty folder, and return the folder.

    The templates are "numpy" and "pytorch", which learn scikit-learn's digits on non-IID clients,
    "batched", which is "pytorch" with a functional training step, "loop", which is
    "numpy" with a custom loop, and "cocoa", which tells odd from even digits by CoCoA.
    """
    target = user_path(directory, "DIRECTORY")
    names = sorted(path.parent.name for path in _TEMPLATES.glob("*/pyproject.toml"))
    template = parse_choice(template, "--template", names)
    package = _package_name(target.resolve().name)
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} exists already; give a new or an empty folder")
        for name, text in _files(template):
            path = target / name.replace(_PACKAGE, package)
            path.parent.mkdir(parents=True, exist_ok=True)
            named = text.replace(_PACKAGE, package).replace(_PROJECT, package.replace("_", "-"))
            path.write_text(named, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {target}: {error.strerror}") from None
    return target


def _files(template: str) -> Iterator[tuple[str, str]]:
    for root in (_TEMPLATES / _SHARED, _TEMPLATES / template):
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".toml", ".md"):
                text = path.read_text(encoding="utf-8")
                extra = extra_app_sections() if path.name == "pyproject.toml" else ""
                yield path.relative_to(root).as_posix(), text + extra


def _package_name(folder: str) -> str:
    """Derive a name that Python can import, Flower accepts, and no installed package has."""
    import keyword
    from importlib.metadata import packages_distributions

    plain = unicodedata.normalize("NFKD", folder).encode("ascii", "ignore").decode()
    name = "_".join(re.findall(r"[a-z0-9]+", plain.lower()))[:24].rstrip("_") or "app"
    if name[0].isdigit():
        name = f"app_{name}"
    taken = {"umbel", "torch", *sys.stdlib_module_names, *keyword.kwlist, *packages_distributions()}
    return f"{name}_app" if name in taken else name
