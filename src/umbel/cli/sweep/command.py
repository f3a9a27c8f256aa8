"""`umbel sweep`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from umbel.cli.flags import with_flags
from umbel.cli.options import Json
from umbel.cli.text import print_json
from umbel.simulation.sweeps.options import SweepOptions


@with_flags(SweepOptions, without=["debug"])
def sweep_command(
    app: Annotated[Path, Argument(hidden=True)], *, as_json: Json = False, **options: Any
) -> None:
    """Simulate every combination of some settings and seeds.

    APP is the folder with the app's pyproject.toml. The same command goes on with a sweep that was
    stopped, and with further values or seeds it adds to it.

    \b
    Example:
      umbel sweep my-app --clients 100 --vary 'learning-rate=0.01,0.1' --seeds 3 --out rates
      umbel sweep my-app --fleet phones --vary-flag 'select=random,utility' --seeds 5 --out choice
    """
    # Rich is slow to import.
    from umbel.cli.sweep.display import SweepDisplay, print_summary
    from umbel.simulation.sweeps.api import sweep

    with SweepDisplay() as display:
        result = sweep(app, observer=display, **options)
    if as_json:
        print_json(result)
    else:
        print_summary(result)
    if any(run.state == "failed" for run in result.runs):
        raise Exit(1)
