"""Makes a command's flags from the options that its function takes."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any

import typer

from umbel.options import Option, declared_options

_Command = Callable[..., None]


def with_flags(kind: type, *, without: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Give a command a flag for each option of `kind`, before its own keyword-only flags.

    The command takes their values as `**options`, ready to be passed on to its function.
    """
    options = [option for option in declared_options(kind) if option.name not in without]

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            negated = {o.name: not values[o.name] for o in options if o.default is True}
            command(**values | negated)

        return _add_flags(run, map(_parameter, options))

    return decorate


def with_keywords_of(function: Callable[..., object]) -> Callable[[_Command], _Command]:
    """Like `with_flags`, for a function whose keyword-only parameters are annotated as flags."""
    parameters = inspect.signature(function).parameters.values()
    return functools.partial(_add_flags, flags=[p for p in parameters if p.kind is p.KEYWORD_ONLY])


def _add_flags(command: _Command, flags: Iterable[inspect.Parameter]) -> _Command:
    own = inspect.signature(command).parameters.values()
    first = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
    last = [p for p in own if p.kind is p.KEYWORD_ONLY]
    vars(command)["__signature__"] = inspect.Signature([*first, *flags, *last])
    return command


def _parameter(option: Option[Any, Any]) -> inspect.Parameter:
    """The parameter from which Typer makes an option's flag."""
    is_switch = isinstance(option.default, bool)
    text = option.description
    if option.default_text:
        text += f"  [default: {option.default_text}]"
    flag = typer.Option(option.flag, metavar=option.metavar, help=text)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if is_switch else option.default,
        annotation=Annotated[bool if is_switch else option.flag_type | None, flag],
    )
