"""Decides which existing files a report may replace, and replaces them atomically."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from umbel.errors import InputError
from umbel.report.page import check_page_name

GENERATOR = "umbel report"
_MARK = f'<meta name="generator" content="{GENERATOR}">'.encode()
_HEAD_BYTES = 300


def check_report(file: Path) -> None:
    """Refuse to replace any file but an earlier report, which can be made again."""
    with _explaining_write_errors(file, "--out"):
        check_page_name(file, "--out")
        if file.exists() and not (file.is_file() and _is_report(file)):
            raise InputError(f"{file} exists already, and is not a report; give --out a new name")


def check_export(file: Path, content: bytes, flag: str, suffixes: Sequence[str]) -> None:
    """Refuse to replace a file, unless the new content only extends it, so that nothing is lost."""
    with _explaining_write_errors(file, flag):
        if file.suffix.lower() not in suffixes:
            raise InputError(
                f"{flag} is {file}; the name of a table ends in {' or '.join(suffixes)}"
            )
        if not file.parent.is_dir():
            raise InputError(f"cannot write {file}: there is no folder {file.parent}")
        if file.exists() and not (file.is_file() and _is_start_of(content, file)):
            raise InputError(f"{file} exists already, with other contents; give {flag} a new name")


def replace_file(file: Path, content: bytes, flag: str) -> None:
    """Write a file so that a reader sees either all of the old content or all of the new."""
    with _explaining_write_errors(file, flag):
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
def _explaining_write_errors(file: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {file}: {error.strerror}; give {flag} another place"
        ) from None
