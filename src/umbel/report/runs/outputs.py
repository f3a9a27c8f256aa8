"""Which files a report may replace, and how."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from umbel.errors import InputError
from umbel.report.page import check_name

GENERATOR = "umbel report"
_MARK = f'<meta name="generator" content="{GENERATOR}">'.encode()
_HEAD_BYTES = 300


def check_report(file: Path) -> None:
    """Only a page that was made from run folders can be made again."""
    with _blaming(file, "--out"):
        check_name(file, "--out")
        if file.exists() and not (file.is_file() and _is_report(file)):
            raise InputError(f"{file} exists already, and is not a report; give --out a new name")


def check_table(file: Path, content: bytes) -> None:
    """An earlier export of a run that has gone on may be replaced, since nothing is lost."""
    with _blaming(file, "--csv"):
        if file.suffix.lower() != ".csv":
            raise InputError(f"--csv is {file}; the name of a table ends in .csv")
        if not file.parent.is_dir():
            raise InputError(f"cannot write {file}: there is no folder {file.parent}")
        if file.exists() and not (file.is_file() and _is_start_of(content, file)):
            raise InputError(f"{file} exists already, with other contents; give --csv a new name")


def replace(file: Path, content: bytes, flag: str) -> None:
    """A reader gets the old file or the new one, whole."""
    with _blaming(file, flag):
        target = file.resolve()
        partial = target.with_name(f".umbel-{os.urandom(6).hex()}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            if partial.exists():
                partial.unlink()


def _is_start_of(content: bytes, file: Path) -> bool:
    return file.stat().st_size <= len(content) and content.startswith(file.read_bytes())


def _is_report(file: Path) -> bool:
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    return _MARK in head or not head


@contextmanager
def _blaming(file: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {file}: {error.strerror}; give {flag} another place"
        ) from None
