"""`umbel run`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from umbel.cli.flags import with_flags
from umbel.cli.options import Json
from umbel.runs.folder import to_json
from umbel.simulation.scripts.api import ScriptOptions, run


@with_flags(ScriptOptions)
def run_command(
    script: Annotated[str, Argument(hidden=True)],
    arguments: Annotated[list[str] | None, Argument(hidden=True)] = None,
    *,
    is_module: Annotated[
        bool, Option("-m", help="SCRIPT is the name of a module, as after python -m.")
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run a script that calls Flower's start_simulation or run_simulation, unchanged.

    Umbel's flags come before SCRIPT. All that follows it is the script's own.

    \b
    Example:
      umbel run main.py --rounds 50
      umbel run --fleet phones --out night --resume main.py
      umbel run -m fedprox.main --multirun mu=0,1
    """
    # Rich is slow to import.
    from umbel.cli.simulate.display import open_display
    from umbel.cli.simulate.tables import print_summary

    with open_display(debug=options["debug"], as_json=as_json) as display:
        results = run(script, arguments or (), is_module=is_module, observer=display, **options)
    if as_json and results:
        simulations = [asdict(result) for result in results]
        print(to_json(simulations[-1] | {"simulations": simulations}))
        return
    for result in results:
        print_summary(result, has_target=options["target"] is not None)
