"""The `umbel` command."""

import functools
import io
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NoReturn, ParamSpec

import typer
from typer.core import TyperCommand

from umbel.cli import split
from umbel.cli.cluster import commands as cluster
from umbel.cli.cluster.node import node_command
from umbel.cli.cocoa import cocoa_command, predict_command
from umbel.cli.fleet import commands as fleet
from umbel.cli.new import new_command
from umbel.cli.plan.command import plan_command
from umbel.cli.report import report_command
from umbel.cli.simulate.command import simulate_command
from umbel.cli.simulate.run import run_command
from umbel.cli.sweep.command import sweep_command
from umbel.cli.text import printable, short_path, with_notes
from umbel.errors import RESUMABLE, ClientRaisedError, InputError, UmbelError
from umbel.runtime.debugger import has_ide_debugger

_Arguments = ParamSpec("_Arguments")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        # Typer 0.20 escapes its brackets for Rich even when it prints plain text.
        return super().get_help(ctx).replace("\\[", "[")


def _with_exit_status(command: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    @functools.wraps(command)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        given: dict[str, Any] = kwargs
        script_words = 1 + len(given["arguments"] or ()) if "script" in given else 0
        try:
            command(*args, **kwargs)
        except UmbelError as error:
            if isinstance(error, ClientRaisedError) and has_ide_debugger():
                raise  # it stops at an uncaught exception
            _exit(f"error: {error}", error, 2 if isinstance(error, InputError) else 1, script_words)
        except KeyboardInterrupt as interrupt:
            _exit("Interrupted.", interrupt, 130, script_words)

    return run


def _exit(message: str, error: BaseException, status: int, script_words: int) -> NoReturn:
    lines = [with_notes(message, error)]
    if folder := getattr(error, RESUMABLE, None):
        lines.append(f"To resume it:\n  {_resume_command(sys.argv[1:], folder, script_words)}")
    print(printable("\n".join(lines)), file=sys.stderr)
    raise typer.Exit(status)


def _resume_command(arguments: list[str], folder: Path, script_words: int) -> str:
    count = len(arguments) - script_words  # what follows a script's name is the script's own
    count -= bool(script_words) and arguments[count - 1] in ("-m", "--")
    own, scripts = arguments[:count], arguments[count:]
    has_out = any(word.partition("=")[0] == "--out" for word in own)
    out = [] if has_out else ["--out", short_path(folder)]
    resume = [] if "--resume" in own else ["--resume"]
    return shlex.join(["umbel", *own, *out, *resume, *scripts])


def _add_group(name: str, module: ModuleType) -> None:
    group = typer.Typer(no_args_is_help=True, help=module.HELP)
    for word, command in module.COMMANDS.items():
        group.command(word, cls=_Command)(_with_exit_status(command))
    app.add_typer(group, name=name)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"umbel {version('umbel')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run unchanged Flower apps on thousands of simulated clients, or on real devices.

    \b
    Example:
      umbel new my-app
      umbel simulate my-app --clients 100
    """


app.command("new", cls=_Command)(_with_exit_status(new_command))
app.command("simulate", cls=_Command)(_with_exit_status(simulate_command))
app.command("run", cls=_Command, context_settings={"allow_interspersed_args": False})(
    _with_exit_status(run_command)
)
app.command("sweep", cls=_Command)(_with_exit_status(sweep_command))
app.command("report", cls=_Command)(_with_exit_status(report_command))
app.command("plan", cls=_Command)(_with_exit_status(plan_command))
app.command("cocoa", cls=_Command)(_with_exit_status(cocoa_command))
app.command("predict", cls=_Command)(_with_exit_status(predict_command))
_add_group("fleet", fleet)
app.command("node", cls=_Command)(_with_exit_status(node_command))
_add_group("cluster", cluster)
_add_group("split", split)


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    app(prog_name="umbel")
