"""`umbel node`."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import umbel
from umbel.cli.flags import with_flags
from umbel.cli.options import Json
from umbel.cli.text import print_result, short_path, with_notes
from umbel.cluster.options import NodeOptions
from umbel.errors import InputError, UmbelError
from umbel.files import user_path
from umbel.runs.observer import Observer
from umbel.simulation.result import NO_WEIGHTS
from umbel.units import format_count

if TYPE_CHECKING:
    from umbel.cluster.results import Weights

_LOG_FORMATS = ("text", "json")
_LogFormat = Annotated[
    str | None,
    Option(
        "--log-format",
        metavar="FORMAT",
        help="Log with a time, a level and the node's name: as text, or as json with one object "
        "a line.  [default: text, unless on a terminal]",
    ),
]
NoSeed = Annotated[
    bool, Option("--no-seed", help="Take all randomness from the system. This is the default.")
]


def refuse_both_seeds(seed: int | None, no_seed: bool) -> None:
    """`--no-seed` only names the default, but it must not be overruled in silence."""
    if no_seed and seed is not None:
        raise InputError("--seed has no use with --no-seed; leave out one of them")


@with_flags(NodeOptions)
def node_command(
    folder: Annotated[Path, Argument(hidden=True)],
    app: Annotated[
        Path, Option("--app", metavar="APP", help="This node's copy of the Flower app.")
    ],
    *,
    no_seed: NoSeed = False,
    log_format: _LogFormat = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run a Flower app, unchanged, as one node of a cluster.

    FOLDER is this node's, from `umbel cluster init`. Give every node the same app, run config and
    seed, and every voter the same rules for selection.

    \b
    Example:
      umbel node pi-1 --app my-app --node-config 'data="/mnt/sensors"'
    """
    from umbel.cli.cluster.node_display import NodeDisplay

    if log_format not in (None, *_LOG_FORMATS):
        raise InputError(f'--log-format is "{log_format}"; give {" or ".join(_LOG_FORMATS)}')

    def run(observer: Observer) -> "Weights":
        refuse_both_seeds(options["seed"], no_seed)
        return umbel.run_node(folder, app, observer=observer, **options)

    def summarise(weights: "Weights") -> str:
        return _summary(weights, has_target=bool(options["target"]))

    if not log_format and sys.stderr.isatty():
        weights = run(NodeDisplay())
    else:
        weights = _run_logged(run, summarise, folder, as_json=log_format == "json")
        if not as_json and _has_one_output():  # the log has the summary, and must stay a log
            return
    print_result(weights, summarise(weights), as_json=as_json)


def _run_logged(
    run: Callable[[Observer], "Weights"],
    summarise: Callable[["Weights"], str],
    folder: Path,
    *,
    as_json: bool,
) -> "Weights":
    """Run the node with standard error as a log, whose last record says how it has ended."""
    from umbel.cli.cluster.node_log import LOGGER, NodeLog, node_logging

    with node_logging(_node_name(folder), as_json=as_json) as capture:
        try:
            with capture:
                weights = run(NodeLog())
        except UmbelError as error:
            LOGGER.error(with_notes(f"error: {error}", error))
            raise Exit(2 if isinstance(error, InputError) else 1) from None
        except KeyboardInterrupt as interrupt:
            LOGGER.warning(with_notes("Interrupted.", interrupt))
            raise Exit(130) from None
        except Exception:
            LOGGER.critical("the node has crashed", exc_info=True)
            raise Exit(1) from None
        LOGGER.info(summarise(weights))
        return weights


def _node_name(folder: Path) -> str:
    """The name in the roster or, if the folder cannot be read, the folder's own as one word."""
    from umbel.cluster.membership.node_folder import NodeFolder

    try:
        return NodeFolder(user_path(folder, "the node")).me.name
    except UmbelError:
        return re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII) or "_"


def _has_one_output() -> bool:
    """Whether standard output goes where standard error does, as it does under systemd."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:
        return False


def _summary(weights: "Weights", *, has_target: bool) -> str:
    from umbel.cli.simulate.tables import target_line

    lines = [f"The run is complete, after {format_count(weights.round, 'round')}."]
    if weights.reached or has_target:
        lines.append(f"Target: {target_line(weights.reached)}")
    if weights.path and weights.weights_sha256:
        lines.append(f"Weights: {short_path(weights.path)}, SHA-256 {weights.weights_sha256[:16]}")
    else:
        lines.append(f"note: {NO_WEIGHTS}")
    return "\n".join(lines)
