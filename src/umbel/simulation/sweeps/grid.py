"""Reads `--vary` and `--vary-flag`, and makes a setting of each combination of their values."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from umbel.errors import InputError
from umbel.flower.app.project import Project, RunConfig, Value, read_config
from umbel.formats import check_printable, parse_toml
from umbel.options import Option, declared_options
from umbel.simulation.options import SimulationOptions
from umbel.simulation.settings import SimulationSettings, resolve_settings
from umbel.simulation.sweeps.folder import describe_value
from umbel.simulation.sweeps.options import MAX_RUNS, SweepOptions, Variations
from umbel.simulation.sweeps.results import VariedValues
from umbel.spelling import suggest

_ITEM = re.compile(r"""\s*+("(?:\\.|[^"\\])*+"|'[^']*+'|[^,"']*+)\s*+(,|\Z)""")
_NOT_VARIED = {
    "seed": "give --seeds",
    "run-config": "give --vary for each key",
    "debug": "give it to umbel simulate",
    **dict.fromkeys(["out", "resume", "force", "target"], "it holds for the whole sweep"),
}
_BOOLEANS = {"true": True, "false": False}


class _Typed(str):
    """A value as it was typed, whose type is still to be found."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Setting:
    """One combination of the varied values."""

    values: VariedValues
    simulation: SimulationSettings
    """All that its runs need, but for their seed and their folder."""


@dataclass(frozen=True, slots=True)
class SettingGrid:
    """All settings of a sweep, in order. The last key changes fastest."""

    settings: list[Setting]
    base: Project
    """The app with `--run-config`, and without what is varied."""
    varied_keys: list[str]
    varied_flags: list[str]
    """Their keywords."""

    @property
    def first(self) -> SimulationSettings:
        """The first setting, which stands for all in what is not varied."""
        return self.settings[0].simulation


def read_grid(options: SweepOptions) -> SettingGrid:
    """Make the settings, and refuse any that `umbel simulate` would refuse before it starts."""
    keys = _read_variations(options.vary, "--vary")
    flags = _read_flags(options)
    count = options.seeds * math.prod([*map(len, keys.values()), *map(len, flags.values())])
    if count > MAX_RUNS:
        raise InputError(
            f"that makes {count:,} runs, and the most is {MAX_RUNS:,}; give fewer values or seeds"
        )
    by_flags = [(c, _resolve(options, c)) for c in _combinations(flags)]
    base = by_flags[0][1].project
    configs = _combinations({key: _config_values(base, key, keys[key]) for key in keys})
    settings = []
    for config, (chosen, simulation) in itertools.product(configs, by_flags):
        shown = {_name_of(option, config): value for option, value in chosen.items()}
        project = with_config(base, config)
        settings.append(Setting({**config, **shown}, replace(simulation, project=project)))
    return SettingGrid(settings, base, list(keys), [option.name for option in flags])


def with_config(project: Project, changes: RunConfig) -> Project:
    """The app with further changes to its run config."""
    return replace(
        project, run_config=project.run_config | changes, overrides=project.overrides | changes
    )


def flags_in(values: VariedValues, keywords: Iterable[str]) -> dict[str, object]:
    """The values that a setting has for the flags with these keywords."""
    names = {keyword: keyword.replace("_", "-") for keyword in keywords}
    return {k: values[f"--{n}"] if f"--{n}" in values else values[n] for k, n in names.items()}


def _combinations(values: Mapping[Any, list[Any]]) -> list[dict[Any, Any]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _name_of(option: Option[Any, Any], config: RunConfig) -> str:
    name = option.name.replace("_", "-")
    return f"--{name}" if name in config else name


def _resolve(
    options: SweepOptions, chosen: Mapping[Option[Any, Any], object]
) -> SimulationSettings:
    try:
        return resolve_settings(options.run_options({o.name: v for o, v in chosen.items()}))
    except InputError as error:
        if chosen:
            pairs = ", ".join(f"{_name_of(o, {})}={describe_value(v)}" for o, v in chosen.items())
            error.add_note(f"That is with --vary-flag's {pairs}.")
        raise


def _read_variations(given: Variations | None, flag: str) -> dict[str, list[object]]:
    pairs: Iterable[tuple[Any, Any]]
    if given is None or isinstance(given, Mapping):
        pairs = (given or {}).items()
    else:
        texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        pairs = (split_variation(text, flag) for text in texts)
    variations: dict[str, list[object]] = {}
    for key, values in pairs:
        if key in variations:
            raise InputError(f'{flag} has "{key}" twice; give all of its values at once')
        is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
        if not (is_list and (listed := list(itertools.islice(values, MAX_RUNS + 1)))):
            raise InputError(f'{flag} has {values!r} for "{key}"; give a list of values')
        variations[str(key)] = [v.item() if hasattr(v, "item") else v for v in listed]  # numpy's
    return variations


def split_variation(text: object, flag: str) -> tuple[str, list[str]]:
    """Split `key=a,b` at the commas that are outside quotes."""
    key, sign, rest = str(text).partition("=")
    values = list(_items(rest))
    if not (isinstance(text, str) and key.strip() and sign and values and all(values)):
        example = "lr=0.1,0.01" if flag == "--vary" else "select=random,utility"
        raise InputError(
            f"{flag} is {text!r}; give one name, and its values with commas between them, as in "
            f"'{example}'"
        )
    return key.strip(), values


def _items(text: str) -> Iterator[str]:
    """Yield each value. The last is empty if the text cannot be read to its end."""
    position = 0
    while match := _ITEM.match(text, position):
        yield _Typed(match[1].strip())
        if not match[2]:
            return
        position = match.end()
    yield ""


def _config_values(project: Project, key: str, given: list[object]) -> list[Value]:
    if key not in project.run_config:
        is_flag = key.removeprefix("--").replace("_", "-") in _flags()
        hint = suggest(key, sorted(project.run_config), "it has")
        raise InputError(
            f'--vary: "{key}" is not in [tool.flwr.app.config] of {project.file}; '
            + ("to vary the flag of that name, give --vary-flag" if is_flag else hint)
        )
    default = project.run_config[key]
    values = [_config_value(key, value, default) for value in given]
    _refuse_repeats("--vary", key, values, values)
    return values


def _config_value(key: str, given: object, default: Value) -> Value:
    """Text needs no quotes if the key's default is text. In quotes, any key may have it."""
    value = _parse(given, type(default)) if isinstance(given, _Typed) else given
    if value is None and isinstance(given, _Typed):
        kind = "true or false" if isinstance(default, bool) else "a number"
        advice = "give each key a --vary of its own" if "=" in given else f"give {kind}"
        advice = "put text with spaces in quotes" if isinstance(default, str) else advice
        raise InputError(
            f'--vary: "{key}" is {describe_value(default)} in the app, and cannot be {given}; '
            + advice
        )
    if isinstance(value, Mapping) or (isinstance(value, float) and math.isnan(value)):
        raise InputError(f'--vary: "{key}" cannot be {given}; give numbers, text, true or false')
    return read_config({key: value}, "--vary")[key]


def _parse(text: str, kind: type) -> Value | None:
    """Read a value of a kind, or else return None. Any number will do for an int or a float."""
    if text[0] in "\"'":
        with suppress(ValueError):
            return str(parse_toml(f"value = {text}")["value"])
    elif kind is bool:
        return _BOOLEANS.get(text.lower())
    elif kind is str:
        return None if re.search(r"\s[^\s=]++=", text) else str(text)  # a second key, by mistake
    else:
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    return None


def _flags() -> dict[str, Option[Any, Any]]:
    return {o.name.replace("_", "-"): o for o in declared_options(SimulationOptions)}


def _read_flags(options: SweepOptions) -> dict[Option[Any, Any], list[Value | None]]:
    known, varied = _flags(), dict[Option[Any, Any], list[Value | None]]()
    for typed, given in _read_variations(options.vary_flag, "--vary-flag").items():
        name = typed.removeprefix("--").replace("_", "-")
        if advice := _NOT_VARIED.get(name):
            raise InputError(f"--vary-flag cannot vary --{name}; {advice}")
        if not (option := known.get(name)):
            hint = suggest(name, [each for each in known if each not in _NOT_VARIED], "it has")
            raise InputError(f'--vary-flag: umbel simulate has no flag "{name}" to vary; {hint}')
        if option in varied or getattr(options, option.name) != option.default:
            raise InputError(f"{option.flag} is given twice; give all of its values in --vary-flag")
        varied[option] = values = [_flag_value(option, name, value) for value in given]
        checked = [getattr(replace(options, **{option.name: v}), option.name) for v in values]  # type: ignore[arg-type]
        _refuse_repeats("--vary-flag", name, values, checked)
    return varied


def _flag_value(option: Option[Any, Any], name: str, given: object) -> Value | None:
    is_switch = isinstance(option.default, bool)
    value = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(given, _Typed):
        if given.lower() == "none" and option.default is None:
            return None
        kind = bool if is_switch else option.flag_type if option.flag_type in (int, float) else str
        value = str(given) if (parsed := _parse(given, kind)) is None else parsed
    if isinstance(value, bool) != is_switch or not isinstance(value, Value | None):
        advice = "true or false" if is_switch else f"what {option.flag} takes"
        raise InputError(f'--vary-flag: "{name}" cannot be {given}; give {advice}')
    try:
        check_printable(value)
    except ValueError as error:
        raise InputError(f"--vary-flag: {error}") from None
    return value


def _refuse_repeats(flag: str, key: str, given: list[Any], checked: list[Any]) -> None:
    seen = set()
    for value, meaning in zip(given, checked, strict=True):
        if meaning in seen:
            raise InputError(f'{flag} has the value {describe_value(value)} twice for "{key}"')
        seen.add(meaning)
