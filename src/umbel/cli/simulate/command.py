"""`umbel simulate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from umbel.cli.flags import with_flags
from umbel.cli.options import Json
from umbel.runs.folder import to_json
from umbel.simulation.api import simulate
from umbel.simulation.options import SimulationOptions


@with_flags(SimulationOptions)
def simulate_command(
    app: Annotated[Path, Argument(hidden=True)], *, as_json: Json = False, **options: Any
) -> None:
    """Run a Flower app, unchanged, on simulated clients.

    APP is the folder with the app's pyproject.toml.

    \b
    Example:
      umbel simulate my-app --clients 1000 --run-config 'rounds=5' --memory 3GB
      umbel simulate my-app --fleet phones --select utility --deadline auto
      umbel simulate my-app --fleet phones --target 'accuracy>=0.85'
      umbel simulate my-app --clients 100 --out night --resume
      umbel simulate my-app --clients 10000 --backend ray --ray-address auto
    """
    # Rich is slow to import.
    from umbel.cli.simulate.display import open_display
    from umbel.cli.simulate.tables import print_summary

    with open_display(debug=options["debug"], as_json=as_json) as display:
        result = simulate(app, observer=display, **options)
    if as_json:
        print(to_json(asdict(result)))
    else:
        print_summary(result, has_target=options["target"] is not None)
