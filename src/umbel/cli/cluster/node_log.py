"""A node's standard error as a log: each record has a time, a level and the node's name."""

import datetime
import faulthandler
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TextIO

from umbel.cli.cluster.app_output import APP_LOGGER, log_output
from umbel.cli.simulate.tables import numbers_in
from umbel.cli.text import printable
from umbel.runs.events import Failure, Notice, Round, Start
from umbel.runs.observer import Observer
from umbel.units import format_count, format_seconds

LOGGER = logging.getLogger("umbel.node")

_DRAIN_SECONDS = 2.0  # a process that the app has left behind may keep the pipe open for ever


class NodeLog(Observer):
    """Logs each round that the node learns of, and each change in the cluster."""

    def started(self, start: Start) -> None:
        """Log the app's name and the size of the cluster."""
        LOGGER.info("Running %s in a cluster of %s", start.app, format_count(start.clients, "node"))

    def round_ended(self, finished: Round) -> None:
        """Log the round on one line, which needs no heading."""
        parts = [format_count(len(finished.clients), "client")]
        parts += [f"{len(finished.late):,} late"] if finished.late else []
        if failed := finished.failed - len(finished.late):
            parts.append(f"{failed:,} failed")
        if finished.failed_evaluations:
            parts.append(f"{format_count(finished.failed_evaluations, 'evaluation')} failed")
        parts += [format_seconds(finished.wall_seconds), f"aggregator {finished.aggregator}"]
        for source, metrics in finished.metrics.items():
            parts += [f"{source} {name} {text}" for name, text in numbers_in(metrics).items()]
        _log(logging.INFO, f"round {finished.round}: {', '.join(parts)}", finished.round)

    def client_failed(self, failure: Failure) -> None:
        """Log a call that has failed, with its traceback if it has one."""
        text = "\n".join(filter(None, (failure.reason, failure.traceback)))
        level = logging.WARNING if failure.cause in ("dropout", "timeout") else logging.ERROR
        _log(level, f"round {failure.round}: {text}", failure.round)

    def noticed(self, notice: Notice) -> None:
        """Log a notice."""
        _log(logging.WARNING if notice.is_warning else logging.INFO, notice.text, notice.round)


def _log(level: int, text: str, number: int) -> None:
    LOGGER.log(level, text, extra={"round": number})


class NodeFormatter(logging.Formatter):
    """Formats a record as lines of text, or as one line of JSON."""

    def __init__(self, node: str, *, as_json: bool) -> None:
        super().__init__()
        self._node = node
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        """In text, every line of a message has the record's prefix, so none can pose as another."""
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        source = "app" if record.name == APP_LOGGER.name else "umbel"
        message = super().format(record).rstrip("\n").encode(errors="backslashreplace").decode()
        if self._as_json:
            fields = {"time": time, "level": record.levelname, "node": self._node, "source": source}
            number = {"round": vars(record)["round"]} if "round" in vars(record) else {}
            return json.dumps(fields | number | {"message": message})
        prefix = f"{time} {record.levelname} {self._node} {source}"
        lines = printable(message).replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
        return f"{prefix}: " + lines.replace("\n", f"\n{prefix}| ")


class _LossyHandler(logging.StreamHandler[TextIO]):
    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Drop a record that cannot be written, as to a full disk. A report would be one more."""


@contextmanager
def node_logging(node: str, *, as_json: bool) -> Iterator[ExitStack]:
    """Send this process's log records to standard error, and all else that is written there too.

    Closing the stack that this yields logs the rest of that output, and captures no more.
    """
    with ExitStack() as stack:
        stream, is_own_stream = sys.stderr, sys.stderr is sys.__stderr__
        if is_own_stream:
            stream = os.fdopen(os.dup(2), "w", encoding=stream.encoding, errors="backslashreplace")
            stack.callback(_close, stream)
        handler = _LossyHandler(stream)
        handler.setFormatter(NodeFormatter(node, as_json=as_json))
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        LOGGER.setLevel(logging.INFO)
        APP_LOGGER.setLevel(logging.DEBUG)
        capture = stack.enter_context(ExitStack())
        if is_own_stream:
            capture.enter_context(_capturing_stderr(stream.fileno()))
        yield capture


def _close(stream: TextIO) -> None:
    with suppress(OSError):
        stream.close()


@contextmanager
def _capturing_stderr(original_fd: int) -> Iterator[None]:
    """Put a pipe in place of descriptor 2, which the app's processes inherit for all they print."""
    read_fd, write_fd = os.pipe()
    reader = threading.Thread(target=log_output, args=[read_fd], daemon=True)
    reader.start()
    os.dup2(write_fd, 2)
    os.close(write_fd)
    faulthandler.enable(original_fd)  # the reader would not outlive a crash of this process
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original_fd, 2)
        faulthandler.disable()
        reader.join(_DRAIN_SECONDS)
