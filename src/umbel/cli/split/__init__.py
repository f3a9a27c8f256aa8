"""`umbel split` and its subcommands."""

from collections.abc import Callable

from umbel.cli.split.plan_commands import (
    cost_command,
    figures_command,
    plan_command,
    tradeoff_command,
)
from umbel.cli.split.run_commands import demo_command, export_command, run_command, semantic_command

HELP = """Split a neural network across tiny nodes.

\b
Example:
  umbel split plan --layers 64,32,10 --nodes 4 --out plan.json
  umbel split run plan.json
"""
COMMANDS: dict[str, Callable[..., None]] = {
    "plan": plan_command,
    "cost": cost_command,
    "tradeoff": tradeoff_command,
    "semantic": semantic_command,
    "run": run_command,
    "export": export_command,
    "demo": demo_command,
    "figures": figures_command,
}
