"""Hides Flower's progress messages, since Umbel reports progress itself."""

import logging

from flwr.supercore.logger import console_handler

from umbel.flower.patches.internals import FLOWER_DIRECTORY

_shown_deprecations: set[str] = set()


def patch_logging(*, verbose: bool) -> None:
    """Turn off colours, and unless `verbose`, show only Flower's warnings and the app's lines."""
    console_handler.colored = False
    if not verbose:
        console_handler.addFilter(_should_show)


def _should_show(record: logging.LogRecord) -> bool:
    if "deprecat" in str(record.msg).lower():  # Flower repeats some for every call
        is_new = record.getMessage() not in _shown_deprecations
        _shown_deprecations.add(record.getMessage())
        return is_new
    is_from_flower = record.pathname.startswith(f"{FLOWER_DIRECTORY}/")
    is_from_logging_mod = record.module == "comms_mods"  # an app adds these mods only to see logs
    return record.levelno >= logging.WARNING or not is_from_flower or is_from_logging_mod
