"""`umbel.plan_app`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from umbel.errors import RunError
from umbel.flower.app.project import Overrides
from umbel.planning.commands import simulate_command_line
from umbel.planning.results import MAX_TRIED, AppPlan, Pilot, Speedup, near_best
from umbel.planning.scenario import MAX_DEVICES
from umbel.runs.target import read_target
from umbel.simulation.options import SimulationOptions
from umbel.simulation.settings import resolve_settings
from umbel.units import format_seconds, parse_count, whole_number

if TYPE_CHECKING:
    from umbel.fleet.fleet import Fleet
    from umbel.simulation.pilots import AppPilots

_SURELY_ONLINE = 3  # deviations below the mean number of clients that are online


def plan_app(
    app: str | os.PathLike[str],
    fleet: str | os.PathLike[str],
    target: str,
    *,
    clients: int | None = None,
    max_devices: int | str = 100,
    repeats: int = 3,
    seed: int = 0,
    run_config: Overrides | None = None,
    select: str = "random",
    unit: str | None = None,
    example_time: float | str | None = None,
    on_pilot: Callable[[Pilot], object] | None = None,
) -> AppPlan:
    """Find how many clients a round take an unchanged Flower app to a target soonest.

    Further pilots then show whether `--buffer` and `--compress` would take it there sooner.

    Args:
        app: The folder with the app's `pyproject.toml`.
        fleet: A fleet file, a latency matrix or a preset, on which the pilots are timed.
        target: A metric and its value, such as "accuracy>=0.9" or "train.loss<=0.2".
        clients: How many nodes there are. By default, the fleet's.
        max_devices: The most clients a round to try.
        repeats: The pilots for each count, with the seeds from `seed` up. Leading counts get more.
        seed: The first pilot's.
        run_config: As for `simulate`, and so are `select`, `unit` and `example_time`.
        on_pilot: Is given each pilot as it ends.

    Raises:
        InputError: A file or a setting is wrong.
        RunError: The app failed, or no count reached the target.
    """
    goal, most = read_target(target), parse_count(max_devices, "--max-devices", MAX_DEVICES)
    first = whole_number(seed, "--seed", minimum=0)
    seeds = range(first, first + whole_number(repeats, "--repeats", minimum=2, maximum=100))
    options = SimulationOptions(
        app,
        clients,
        run_config=run_config,
        fleet=fleet,
        unit=unit,
        example_time=example_time,
        select=select,
        checkpoints=False,
    )
    settings = resolve_settings(options)
    from umbel.planning.pilots.app import fit_curve, out_of_rounds_remarks, run_pilots
    from umbel.planning.pilots.speedups import plain_pilots, try_speedups
    from umbel.simulation.pilots import AppPilots
    from umbel.simulation.sweeps.launcher import EngineServer, SweepLauncher

    clients, devices = settings.clients, settings.fleet
    assert devices is not None
    server = EngineServer(settings)
    runner = AppPilots(settings, goal, SweepLauncher(server, {}))

    def run(flags: Speedup, seed: int, max_seconds: float) -> Pilot:
        pilot = runner.run(flags, seed, max_seconds)
        if on_pilot:
            on_pilot(pilot)
        return pilot

    online = _usually_online(devices)
    with server:
        server.open()
        max_count = min(most, online)
        pilots = run_pilots(lambda k, *rest: run(Speedup(devices=k), *rest), max_count, seeds)
        if not (fitted := fit_curve(pilots)):
            nearest = (max if goal.is_floor else min)(runner.readings)
            advice = "try more" if goal.is_met(nearest) else "ease --target, or try more"
            raise RunError(
                f"no count of clients up to {max_count:,} reached {runner.target} in every "
                f"pilot, and the best reading was {nearest:.4g}; {advice} rounds with --run-config"
            )
        best, curve, evidence = fitted
        plain = plain_pilots(run, [p for p in pilots if p.devices == best.devices], len(seeds))
        speedups = tuple(
            each if each.reason else replace(each, command=_command(runner, each, plain[0].seed))
            for each in try_speedups(run, plain, max_count)
        )
    warnings = [
        f"with {flags}: {text}" if flags else text for text, flags in runner.warnings.items()
    ]
    remarks = [*devices.remarks, *warnings[:5], *out_of_rounds_remarks(pilots, best)]
    if best.devices == most < online:
        remarks.append(MAX_TRIED)
    elif best.devices == online < clients:
        remarks.append(
            f"no more than {online:,} a round were tried, since more are not always online"
        )
    if example_time is None and (measured := runner.settings.options.example_time):
        figure = format_seconds(measured).replace(" ", "")
        remarks.append(
            f"the times rest on this machine's speed; to repeat them, give --example-time {figure}"
        )
    return AppPlan(
        target=str(runner.target),
        clients=clients,
        best=best,
        near_best=near_best(curve),
        curve=curve,
        evidence=evidence,
        remarks=tuple(remarks),
        speedups=speedups,
        command=_command(runner, Speedup(devices=best.devices), first),
    )


def _command(runner: "AppPilots", flags: Speedup, seed: int) -> str:
    """The command that repeats a pilot. It leaves out what is a default."""
    options = runner.settings.options
    assert options.app is not None
    settings = {
        "fleet": options.fleet,
        "unit": options.unit,
        "clients": options.clients,
        "example_time": f"{options.example_time * 1000:.12g}ms" if options.example_time else None,
        "select": None if options.select == "random" else options.select,
    } | runner.options_for(flags, seed)
    overrides = runner.settings.project.overrides
    return simulate_command_line(options.app, overrides, settings | {"seed": seed or None})


def _usually_online(fleet: "Fleet") -> int:
    """How many nodes are nearly always online. With schedules, as many as at the start will do."""
    is_reachable = fleet.links_to(fleet.first_aggregator, 0).loss < 1
    means, first = fleet.devices.availability * is_reachable, fleet.online_chances(0) * is_reachable
    counts = (p.sum() - _SURELY_ONLINE * (p @ (1 - p)) ** 0.5 for p in (means, first))
    return max(1, int(max(counts)))
