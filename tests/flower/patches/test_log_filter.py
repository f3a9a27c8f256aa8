import logging

import pytest
from flwr.clientapp.mod import message_size_mod
from flwr.serverapp.strategy import FedAvg

from umbel.flower.patches.log_filter import patch_logging
from umbel.flower.patches.versions import console_handler


@pytest.mark.parametrize(
    ("file", "level", "is_shown"),
    [
        (FedAvg.summary.__code__.co_filename, logging.INFO, False),
        (FedAvg.summary.__code__.co_filename, logging.WARNING, True),
        (message_size_mod.__code__.co_filename, logging.INFO, True),
        (__file__, logging.INFO, True),
    ],
    ids=["Flower's progress", "Flower's warning", "a mod that logs", "the app"],
)
def test_only_flowers_progress_is_hidden(monkeypatch, file, level, is_shown):
    assert console_handler in logging.getLogger("flwr").handlers
    monkeypatch.setattr(console_handler, "colored", True)  # raises if Flower has renamed it
    monkeypatch.setattr(console_handler, "filters", [])
    patch_logging(verbose=False)
    record = logging.LogRecord("flwr", level, file, 1, "text", (), None)
    assert bool(console_handler.filter(record)) is is_shown
