"""Validates users' input with pydantic, and words the first problem as an `InputError`.

    class Modem(InputModel):
        rate_bps: Rate = Field(alias="rate")
        retries: Annotated[int, parsed_by(whole_number, maximum=9)] = 3

    validate(Modem, {"rate": "fast"}, "a.toml")
    # InputError: rate of a.toml is "fast"; give a rate above zero, such as "5Mbit/s"

A model's own validators raise `ValueError` with the rest of a sentence whose subject is the table
or the key, such as "has both compute and speed; leave out one of them".

Importing pydantic is slow, so `umbel --help` must not import this module.
"""

import reprlib
from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator
from pydantic_core import ErrorDetails

from umbel.errors import InputError
from umbel.spelling import suggest
from umbel.units import (
    parse_bytes,
    parse_decibels,
    parse_rate,
    parse_seconds,
    parse_share,
    parse_text,
)

_Model = TypeVar("_Model", bound=BaseModel)


class InputModel(BaseModel):
    """The base of a model for a table that a user writes. Unknown keys are refused."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # Pydantic's `extra="forbid"` suggests no key, and builds an error for each of a million.
    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_key(cls, table: object) -> object:
        known = _keys_of(cls)
        if isinstance(table, dict) and not table.keys() <= known.keys():
            key = str(next(key for key in table if key not in known))
            hint = suggest(key, list(known), "it may have")
            raise ValueError(f'has the unknown key "{key}"; {hint}')
        return table

    def given_fields(self) -> dict[str, Any]:
        """The values that the input gave, by field name. Defaults are left out."""
        return {name: getattr(self, name) for name in self.model_fields_set}


@cache
def _keys_of(model: type[BaseModel]) -> dict[str, None]:
    return dict.fromkeys(field.alias or name for name, field in model.model_fields.items())


class _ParserError(ValueError):
    """A parser has refused a value.

    Its message must name the key, which pydantic does not tell a validator. So `input_error` calls
    `parse_again` with the name, to make the parser raise its message.
    """

    def __init__(self, parse_again: Callable[[str], object]) -> None:
        self.parse_again = parse_again


def parsed_by(parse: Callable[..., object], **options: object) -> PlainValidator:
    """The annotation for a field that is read by `parse(value, name, **options)`.

    `parse` is one of the parsers in `umbel.units`, or raises `InputError` as they do.
    """

    def validator(value: object) -> object:
        try:
            return parse(value, "it", **options)
        except InputError:
            raise _ParserError(partial(parse, value, **options)) from None

    return PlainValidator(validator)


Text = Annotated[str, parsed_by(parse_text)]
Seconds = Annotated[float, parsed_by(parse_seconds)]
SecondsOrZero = Annotated[float, parsed_by(parse_seconds, allow_zero=True)]
Bytes = Annotated[int, parsed_by(parse_bytes)]
Rate = Annotated[float, parsed_by(parse_rate)]
Decibels = Annotated[float, parsed_by(parse_decibels)]
Proportion = Annotated[float, parsed_by(parse_share)]


def validate(
    model: type[_Model],
    table: object,
    owner: object,
    *,
    name_key: Callable[[str], str] | None = None,
    advice: str = "",
) -> _Model:
    """Validate `table` as a `model`, or raise the `input_error` for these arguments."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise input_error(error, owner, name_key=name_key, advice=advice) from None
    except RecursionError:  # a value that was just shallow enough to parse, but not to quote
        raise InputError(f"{owner} has a value that is nested too deeply") from None


def input_error(
    error: ValidationError,
    owner: object,
    *,
    name_key: Callable[[str], str] | None = None,
    advice: str = "",
) -> InputError:
    """Word the first problem that pydantic found: where it is, the value, the cause and the fix.

    Args:
        error: What pydantic raised. Give long lists `fail_fast`, or it has an entry for each item.
        owner: What was validated, such as a file, or `device "pi"`.
        name_key: Turns a key's path, such as `nodes.0.ram`, into its name in the message, such as
            a flag. By default, the name is `nodes.0.ram of OWNER`.
        advice: A fix to add to pydantic's own causes, such as "plan it again".
    """

    def name(path: tuple[int | str, ...]) -> str:
        if not (key := ".".join(map(str, path))):
            return str(owner)
        return name_key(key) if name_key else f"{key} of {owner}"

    problem = error.errors(include_url=False)[0]
    path, cause = problem["loc"], problem.get("ctx", {}).get("error")
    if isinstance(cause, _ParserError):
        try:
            cause.parse_again(name(path))
        except InputError as refusal:
            return refusal
    if isinstance(cause, ValueError):
        return InputError(f"{name(path)} {cause}")
    if problem["type"] == "missing":
        message = f'{name(path[:-1])} needs the key "{path[-1]}"'
    elif problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        message = f'{name(path[:-1])} has the unknown key "{path[-1]}"'
    else:
        message = f"{name(path)} is {_quote(problem['input'])}; {_requirement(problem)}"
    return InputError(f"{message}; {advice}" if advice else message)


def _quote(value: object) -> str:
    """Lists and tables are abridged, since one can be as large as its file."""
    return repr(value) if isinstance(value, str) else reprlib.repr(value)


def _requirement(problem: ErrorDetails) -> str:
    """Turn pydantic's "Input should be ..." into "it should be ..."."""
    if problem["type"] in ("model_type", "dataclass_type", "dict_type"):
        return "it should be a table of keys and values"  # pydantic would name a Python class
    subject, should, rest = problem["msg"].partition(" should ")
    return f"it should {rest}" if should else subject
