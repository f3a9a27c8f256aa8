"""`umbel.sweep`."""

from umbel.options import takes_options
from umbel.simulation.sweeps.grid import read_grid
from umbel.simulation.sweeps.options import SweepOptions
from umbel.simulation.sweeps.results import SweepResult


@takes_options(SweepOptions)
def sweep(options: SweepOptions) -> SweepResult:
    """Simulate an app with every combination of some config values, flags and seeds.

    `vary` and `vary_flag` may also be mappings, such as `{"lr": [0.1, 0.01]}`. The other keywords
    are those of `simulate`. A run that fails or diverges raises nothing: its `state` says so.

    Args:
        app: The folder with the app's `pyproject.toml`.
        {options}
        observer: Is told of progress, and of each run that ends.

    Raises:
        InputError: A file or a setting is wrong, or `out` holds a sweep with other settings.
        RunError: The app failed in the pilot that a fleet's times rest on.
    """
    grid = read_grid(options)
    from umbel.simulation.sweeps.driver import drive_sweep  # it needs POSIX, which is now certain

    return drive_sweep(options, grid)
