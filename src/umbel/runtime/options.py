"""The options about running an app that `umbel simulate` and `umbel node` both have."""

from functools import partial

from umbel.flower.app.project import Overrides
from umbel.options import Option
from umbel.units import whole_number

RUN_CONFIG: Option[Overrides | None, Overrides | None] = Option(
    None,
    "Changes to the app's run config, such as 'rounds=3', or a TOML file of them.",
    "PAIRS",
    flag_type=list[str],
)
THREADS: Option[int, int] = Option(
    1,
    "The threads that each client computes with. It changes the rounding.",
    "N",
    partial(whole_number, maximum=1024),
    flag_type=int,
    affects_result=True,
)
VERBOSE: Option[bool, bool] = Option(False, "Show Flower's own log too.")
