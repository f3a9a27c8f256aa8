"""`umbel cluster start` and `umbel cluster extend`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, confirm

import umbel
from umbel.cli.options import Json
from umbel.cli.text import note, print_result, printable
from umbel.cluster.results import PlacedOrder
from umbel.errors import InputError, PrivacyError, RunError
from umbel.units import format_count, format_some

_Directory = Annotated[Path, Argument(metavar="DIR", hidden=True)]


def start_command(
    directory: _Directory,
    run: Annotated[str, Option(metavar="NAME", help="A name that no run has had.")],
    run_config: Annotated[
        list[str] | None,
        Option(
            metavar="PAIRS",
            help="Changes to the run config that the nodes were started with, or a TOML file.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Abandon a run that is still going.")] = False,
    as_json: Json = False,
) -> None:
    """Start a new run on nodes that have --stay.

    \b
    Example:
      umbel cluster start lab --run second --run-config 'learning-rate=0.05'
    """
    order = umbel.start_run(directory, run, run_config=run_config, force=force)
    if order.follows_private_run:
        note(
            "the last run used differential privacy. This one spends more of the same clients' "
            "budgets, and an accountant in their Context.state starts again from zero"
        )
    _print_order(order, f'starts the run "{order.run}"', as_json=as_json)


def extend_command(
    directory: _Directory,
    run_config: Annotated[
        list[str],
        Option(metavar="PAIRS", help="The one key that asks for more rounds, with its new value."),
    ],
    confirm_privacy: Annotated[
        bool,
        Option("--confirm-privacy", help="Under differential privacy, spend more without asking."),
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Go on where Umbel cannot check that only rounds are added.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Add rounds to the finished run of nodes that have --stay.

    \b
    Example:
      umbel cluster extend lab --run-config 'num-server-rounds=50'
    """
    extend = partial(umbel.extend_run, directory, run_config, force=force)
    try:
        order = extend(confirm_privacy=confirm_privacy)
    except PrivacyError as error:
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            raise
        print(printable(f"warning: {error}"), file=sys.stderr)
        with redirect_stdout(sys.stderr):  # some versions of Click end the prompt there
            is_confirmed = confirm("Extend it?", err=True)
        if not is_confirmed:
            raise InputError("the run is left as it was") from None
        order = extend(confirm_privacy=True)
    note(
        "no client was run to check this. If the ClientApp or the aggregation uses the number of "
        "rounds, as in a schedule, the result differs from a longer run's"
    )
    rounds = f" to {format_count(order.rounds, 'round')}" if order.rounds else ""
    _print_order(order, f'extends the run "{order.run}"{rounds}', as_json=as_json)


def _print_order(order: PlacedOrder, action: str, *, as_json: bool) -> None:
    pairs = format_some([f"{key}={value!r}" for key, value in order.run_config.items()], 10)
    text = f"Order {order.number} {action}{f', with {pairs}' if pairs else ''}."
    told = f" It has begun on {format_some(order.told, 7)}." if order.told else ""
    print_result(order, text + told, as_json=as_json)
    if order.absent:
        note(f"no word from {format_some(order.absent)}; each joins once it runs with --stay")
    faults = [f"{name} cannot follow it: {fault}" for name, fault in order.faults.items()]
    if faults and len(faults) >= len(order.told):  # the rest are no majority
        raise RunError(f"the order is placed, but {'; '.join(faults)}")
    note(*faults)
