"""`umbel.plan`, `umbel.sweep_plan` and `umbel.train_cocoa`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypedDict, Unpack

from umbel.cocoa.config import MAX_ROUNDS
from umbel.errors import InputError
from umbel.files import LINEAR_MODEL, File, check_new
from umbel.memory import check_memory, refusing_memory_errors
from umbel.planning.commands import cocoa_command_line
from umbel.planning.results import MAX_TRIED, Plan, Sweep, Training
from umbel.planning.scenario import (
    MAX_DEVICES,
    Scenario,
    ScenarioSettings,
    flag_of,
)
from umbel.spelling import suggest
from umbel.units import format_count, parse_seconds, whole_number

_MAX_SWEPT = 1000
_WIDENING_FACTOR = 4  # by which the range of counts grows when the best one is the largest tried
_NEAR_LIMIT = 0.7
_BYTES_PER_WEIGHT = 48  # in an array, in a list, and as a float in the result's tuple


class DataFileSettings(TypedDict, total=False):
    """How a file of examples is read and trained on. docs/cocoa.md explains the keys."""

    label: str | int
    drop: Sequence[str]
    decimal: str
    header: bool
    skip_broken_rows: bool
    positive: str
    loss: str
    solver: str
    passes: int
    momentum: bool
    intercept: bool
    scale: bool
    seed: int


class TrainingSettings(ScenarioSettings, DataFileSettings):
    """The keywords of `train_cocoa`."""


class PlanSettings(TrainingSettings, total=False):
    """The keywords of `plan`."""

    fleet: File
    unit: str
    data: File
    pilot_rounds: int
    deadline: float | str
    check: bool


def plan(scenario: File | None = None, **settings: Unpack[PlanSettings]) -> Plan:
    """Find how many devices train soonest. With no arguments, for the paper's scenario.

    Args:
        scenario: A TOML file of settings.
        **settings: Each flag of `umbel plan`, such as `bandwidth="1MHz"`. They override the file.
            `fleet` chooses among unequal devices. `data` takes the rounds from pilots on a file of
            examples, and not from the paper's bound. `deadline` finds the fewest devices that meet
            it, and `check` repeats the best count by Monte Carlo.

    Raises:
        InputError: A file or a setting is wrong.
    """
    return _plan(scenario, _given_settings(settings, PlanSettings))


def sweep_plan(
    setting: str,
    values: Iterable[object],
    scenario: File | None = None,
    **settings: Unpack[PlanSettings],
) -> Sweep:
    """Plan once for each value of a scenario's setting, as in `sweep_plan("snr", [0, 10, 20])`."""
    key, texts = setting.strip().lstrip("-").replace("-", "_"), [str(v).strip() for v in values]
    if key not in (keys := list(ScenarioSettings.__annotations__)):
        raise InputError(f'--sweep has no setting "{setting}"; {suggest(key, keys, "it has")}')
    if isinstance(values, str) or not 0 < len(texts) <= _MAX_SWEPT:
        raise InputError(f"give --sweep from 1 to {_MAX_SWEPT:,} values, as in snr=0,10,20")
    if key in (given := _given_settings(settings, PlanSettings)):
        raise InputError(f"{flag_of(key)} is both given and swept; leave out one of them")
    from umbel.planning.scenario_file import check_swept_value

    for text in texts:
        check_swept_value(key, text)
    plans = tuple(_plan(scenario, given | {key: text}) for text in texts)
    return Sweep(setting=key, values=tuple(texts), plans=plans)


@refusing_memory_errors("training on these examples")
def train_cocoa(
    data: File,
    devices: int = 1,
    *,
    scenario: File | None = None,
    max_rounds: int = MAX_ROUNDS,
    threads: int | None = None,
    holdout: bool = True,
    out: File | None = None,
    on_round: Callable[[int, float, float], object] | None = None,
    on_remark: Callable[[str], object] | None = None,
    **settings: Unpack[TrainingSettings],
) -> Training:
    """Minimise mean loss + regularization / 2 |w|^2 by CoCoA, until the duality gap is `gap`.

    For arrays, there is `umbel.estimators`.

    Args:
        data: A file of examples, as LIBSVM or as a table.
        devices: How many parts the examples are split into.
        scenario: A TOML file of settings, as for `plan`.
        max_rounds: Stop after this many. The result then says that it has not converged.
        threads: The thread limit. By default, one per core. It never changes the result.
        holdout: Whether to train up to five more models, to measure the result's `held_out`.
        out: A new JSON file to save the model in, for `predict`. It is written only on convergence.
        on_round: Called after each round with the number of rounds, the gap and the objective.
        on_remark: Called with each of the result's remarks before the training begins.
        **settings: The other flags of `umbel cocoa`, such as `loss="hinge"`.

    Raises:
        InputError: A file or a setting is wrong.
    """
    from umbel.planning.scenario_file import read_fields

    given = _given_settings(settings, TrainingSettings)
    devices = whole_number(devices, "--devices", maximum=MAX_DEVICES)
    max_rounds = whole_number(max_rounds, "--max-rounds")
    threads = None if threads is None else whole_number(threads, "--threads")
    seed, fields = _seed(given), read_fields(scenario, _settings_of(given, ScenarioSettings))
    if out is not None:
        check_new(out, "--out", ".json")
    import numpy as np

    from umbel.cocoa.holdout import cross_validate
    from umbel.cocoa.loop import train
    from umbel.cocoa.model import predicted_codes
    from umbel.cocoa.model_file import write_model
    from umbel.planning.completion.equal import EqualDevices
    from umbel.planning.training_setup import load_training_setup

    setup = load_training_setup(data, fields, **_settings_of(given, DataFileSettings))
    pipeline, gap = setup.pipeline, setup.scenario.gap
    problem, targets = pipeline.problem, pipeline.targets
    if devices > problem.size:
        raise InputError(
            f"--devices is {devices:,}, but {data} has only "
            f"{format_count(problem.size, 'example')}; lower it"
        )
    _check_model_size(data, pipeline.scaling.width, targets.outputs, is_saved=out is not None)
    if on_remark:
        for remark in setup.remarks:
            on_remark(remark)
    radio, began = EqualDevices(setup.scenario, [devices]), time.monotonic()
    for state in train(problem, devices, seed, gap, max_rounds, threads):
        if on_round:
            on_round(state.rounds, state.gap, state.objective)
    wall_seconds, is_converged = time.monotonic() - began, state.gap <= gap
    model, accuracy = pipeline.model(state.weights), None
    if out is not None and is_converged:
        write_model(out, model)
    if targets.classes:
        accuracy = float(np.mean(predicted_codes(model.scores(pipeline.dataset)) == targets.codes))
    weights, intercepts = tuple(map(tuple, model.weights.tolist())), model.intercepts.tolist()
    return Training(
        rounds=state.rounds,
        gap=state.gap,
        objective=state.objective,
        weights=weights if targets.outputs > 1 else weights[0],
        intercept=tuple(intercepts) if targets.outputs > 1 else intercepts[0],
        is_converged=is_converged,
        loss=targets.loss,
        features=model.encoding.feature_names() if model.encoding else None,
        first_index=None if model.encoding else model.first_index,
        classes=targets.classes,
        positive=targets.classes[1] if len(targets.classes) == 2 else None,
        examples=problem.size,
        accuracy=accuracy,
        held_out=cross_validate(pipeline, gap, seed) if holdout and is_converged else None,
        wall_seconds=wall_seconds,
        wireless=radio.curve(np.array([float(state.rounds)]))[0],
        scenario=setup.scenario,
        remarks=setup.remarks,
    )


def _check_model_size(data: File, features: int, outputs: int, *, is_saved: bool) -> None:
    """Refuse, before it is trained, a model that would not fit in memory or in its file."""
    model = f"a model for the {features:,} features of {data}"
    check_memory(features * outputs * _BYTES_PER_WEIGHT, model)
    if is_saved and features * outputs > (limit := LINEAR_MODEL.max_items or 0):
        raise InputError(f"{model} has over {limit:,} weights, the most that --out can save")


@refusing_memory_errors("this plan")
def _plan(file: File | None, given: dict[str, Any]) -> Plan:
    """Make one plan. Unless the user set a limit, try more devices while the most are the best."""
    from umbel.planning.scenario_file import read_fields

    fields, seed = read_fields(file, _settings_of(given, ScenarioSettings)), _seed(given)
    deadline = parse_seconds(given["deadline"], "--deadline") if "deadline" in given else None
    if (pilot_rounds := given.get("pilot_rounds")) is not None:
        pilot_rounds = whole_number(pilot_rounds, "--pilot-rounds", minimum=4)
    _refuse_unused(given, fields)
    from umbel.fleet.file import read_fleet
    from umbel.planning.completion.equal import refusing_overflow
    from umbel.planning.completion.unequal import UnequalDevices
    from umbel.planning.pilots.cocoa import CocoaPilots, affordable_rounds
    from umbel.planning.planner import make_plan, max_devices

    fleet = read_fleet(given["fleet"], given.get("unit")) if "fleet" in given else None
    setup = None
    if "data" in given:
        from umbel.planning.training_setup import load_training_setup

        setup = load_training_setup(given["data"], fields, **_settings_of(given, DataFileSettings))
        run_pilot = cache(setup.run_pilot)  # a wider range of counts repeats many pilots
        pilot_rounds = pilot_rounds or affordable_rounds(setup.pipeline.problem)
    scenario = setup.scenario if setup else Scenario(**fields)
    has_snr = bool({"snr_up_db", "snr_down_db"} & set(fields))
    with refusing_overflow():
        while True:
            devices = UnequalDevices(scenario, fleet, has_snr=has_snr) if fleet else None
            limit = max_devices(scenario, devices)
            pilots = None
            if setup and pilot_rounds:
                pilots = CocoaPilots(run_pilot, scenario.gap, limit, pilot_rounds, seed)
            result = make_plan(
                scenario,
                fleet=devices,
                pilots=pilots,
                deadline_seconds=deadline,
                check_seed=seed if given.get("check") else None,
            )
            if "max_devices" in fields or not _may_gain_from_more(result, limit):
                break
            scenario = replace(scenario, max_devices=min(_WIDENING_FACTOR * limit, MAX_DEVICES))
    if not setup:
        return result
    command = None if fleet else _advised_command(result, file, given, seed)
    return replace(result, command=command, remarks=(*setup.remarks, *result.remarks))


def _may_gain_from_more(result: Plan, limit: int) -> bool:
    """Whether a count above `limit` could be better. Pilots may miss the last one by chance."""
    is_near_limit = (
        _NEAR_LIMIT * limit < result.best.devices and limit == result.scenario.max_devices
    )
    return limit < MAX_DEVICES and (
        MAX_TRIED in result.remarks or (result.evidence is not None and is_near_limit)
    )


def _advised_command(result: Plan, scenario: File | None, given: dict[str, Any], seed: int) -> str:
    """Return the command that trains as the plan's trial did, with all that the user gave."""
    settings = {"devices": result.best.devices, "scenario": scenario}
    settings |= _settings_of(given, TrainingSettings)
    settings |= {"max_devices": None, "seed": (result.trial.seed if result.trial else seed) or None}
    return cocoa_command_line(given["data"], settings)


def _given_settings(settings: Mapping[str, Any], known: type) -> dict[str, Any]:
    """Refuse keywords that the TypedDict `known` lacks, and drop those that are None."""
    for key in settings.keys() - known.__annotations__.keys():
        hint = suggest(key, list(known.__annotations__), "there are")
        raise InputError(f'there is no setting "{key}"; {hint}')
    return {key: value for key, value in settings.items() if value is not None}


def _settings_of(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in kind.__annotations__}


def _seed(given: dict[str, Any]) -> int:
    return whole_number(given.pop("seed", 0), "--seed", minimum=0)


def _refuse_unused(given: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    """Refuse a setting that would have no effect in combination with the others."""
    needs = {"unit": "fleet"} | dict.fromkeys(
        [*DataFileSettings.__annotations__, "pilot_rounds"], "data"
    )
    for key, needed in needs.items():
        if key in given and needed not in given:
            raise InputError(f"{flag_of(key)} has no use without {flag_of(needed)}")
    if given.get("check") and "fleet" in given:
        raise InputError("--check is for equal devices; leave out --check or --fleet")
    if "coherence" in given and fields.get("channel") != "blocks":
        raise InputError("--coherence has no use without --channel blocks")
