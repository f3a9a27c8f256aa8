"""Declares the options of a command once, for its function, its flags, its help and its checks.

A command's options are the fields of a frozen dataclass, each an `Option`. Making an instance
checks all of them, and the instance then travels to wherever an option is used. `takes_options`
gives a public function the dataclass's keywords, and `cli/flags.py` makes them flags.

This is not a pydantic model because `umbel --help` lists the flags, and must import nothing heavy.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, get_args

_Given = TypeVar("_Given")
_Checked = TypeVar("_Checked")
_Options = TypeVar("_Options")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")


class Option(Generic[_Given, _Checked]):
    """One option. Its type parameters are what a caller may give, and what is read back.

    Args:
        default: The value if the option is left out. A bool makes its flag a switch, which is
            `--no-NAME` if the default is True.
        description: One or two sentences for the help. For a switch, what giving the flag does.
        metavar: The placeholder for the flag's value, such as "SIZE".
        parse: Takes the value and the flag's name, and returns the checked value or raises
            `InputError`. It must accept its own result. It is not called on a default of None.
        flag_type: The type to which the command line converts the flag's text.
        flag: The flag, if it is not the option's name with dashes.
        default_text: What a default of None comes to, for the help.
        affects_result: Whether a run may be resumed only with the same value.
    """

    def __init__(
        self,
        default: _Given,
        description: str,
        metavar: str | None = None,
        parse: Callable[[Any, str], _Checked] | None = None,
        *,
        flag_type: Any = str,
        flag: str | None = None,
        default_text: str | None = None,
        affects_result: bool = False,
    ) -> None:
        self.default = default
        self.description = description
        self.metavar = metavar
        self.flag_type = flag_type
        self.flag = flag or ""
        self.default_text = default_text
        self.affects_result = affects_result
        self._parse = parse

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flag = self.flag or ("--no-" if self.default is True else "--") + name.replace(
            "_", "-"
        )

    def __set__(self, options: object, value: _Given) -> None:
        is_left_out = value is None and self.default is None
        vars(options)[self.name] = (
            self._parse(value, self.flag) if self._parse and not is_left_out else value
        )

    def __get__(self, options: object, owner: type) -> _Checked:
        # `dataclass` reads a field's default from the class.
        return self.default if options is None else vars(options)[self.name]  # type: ignore[return-value]


def declared_options(kind: type) -> list[Option[Any, Any]]:
    """The options of a dataclass: its own, and then those that it inherits."""
    found: dict[str, Option[Any, Any]] = {}
    for owner in kind.__mro__:
        for name, value in vars(owner).items():
            if isinstance(value, Option):
                found.setdefault(name, value)
    return list(found.values())


def takes_options(
    kind: Callable[_Arguments, _Options],
) -> Callable[[Callable[[_Options], _Result]], Callable[_Arguments, _Result]]:
    """Turn a function of one options object into a function of that object's fields.

    The line `{options}` in the function's docstring is replaced by a line for each option.
    """
    assert isinstance(kind, type)
    assert dataclasses.is_dataclass(kind)
    options = {option.name: option for option in declared_options(kind)}
    parameters = [
        p.replace(annotation=get_args(p.annotation)[0]) if p.name in options else p
        for p in inspect.signature(kind).parameters.values()
    ]

    def decorate(function: Callable[[Any], _Result]) -> Callable[_Arguments, _Result]:
        signature = inspect.signature(function).replace(parameters=parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> _Result:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:  # `kind` would raise this too, but under its own name
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(kind(*args, **kwargs))

        lines = "\n".join(map(_docstring_entry, options.values()))
        call.__doc__ = (inspect.getdoc(function) or "").replace("    {options}", lines)
        annotations = {p.name: p.annotation for p in parameters}
        call.__annotations__ = annotations | {"return": signature.return_annotation}
        vars(call)["__signature__"] = signature
        return call

    return decorate


def _docstring_entry(option: Option[Any, Any]) -> str:
    text = option.description
    if isinstance(option.default, bool):
        text = f"If {not option.default}: {text[0].lower()}{text[1:]}"
    if option.default_text:
        text += f" By default, {option.default_text}."
    return textwrap.fill(
        f"{option.name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8
    )
