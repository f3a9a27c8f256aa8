"""The `umbel` command."""

import functools
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn, ParamSpec

import typer
from typer.core import TyperCommand

from umbel.cli.new import new_command
from umbel.cli.simulate import simulate_command
from umbel.cli.text import printable
from umbel.errors import InputError, UmbelError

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
        try:
            command(*args, **kwargs)
        except UmbelError as error:
            _exit(f"error: {error}", error, 2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt as interrupt:
            _exit("Interrupted.", interrupt, 130)

    return run


def _exit(message: str, error: BaseException, status: int) -> NoReturn:
    print(printable("\n".join([message, *getattr(error, "__notes__", [])])), file=sys.stderr)
    raise typer.Exit(status)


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
    """Simulate unchanged Flower apps on thousands of profiled clients.

    \b
    Example:
      umbel new my-app
      umbel simulate my-app --clients 100
    """


app.command("new", cls=_Command)(_with_exit_status(new_command))
app.command("simulate", cls=_Command)(_with_exit_status(simulate_command))


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    app(prog_name="umbel")
