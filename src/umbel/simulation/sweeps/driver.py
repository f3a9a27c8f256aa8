"""Takes a sweep from its settings to its result: the record, the calibration and the runs."""

import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from umbel.errors import RESUMABLE, InputError
from umbel.profiling.cards import visible_cards
from umbel.runs.events import Notice, Progress
from umbel.runs.target import reached_in, read_target
from umbel.simulation.sweeps.findings import findings_on, label_of, run_label
from umbel.simulation.sweeps.folder import SweepFolder, WorkFactors, storable
from umbel.simulation.sweeps.grid import SettingGrid
from umbel.simulation.sweeps.launcher import EngineServer
from umbel.simulation.sweeps.observer import SweepObserver
from umbel.simulation.sweeps.options import SweepOptions
from umbel.simulation.sweeps.private_ray import private_ray
from umbel.simulation.sweeps.record import plan_runs
from umbel.simulation.sweeps.results import SweepResult, SweepRun
from umbel.simulation.sweeps.runner import RunCallbacks, SweepRunner
from umbel.simulation.sweeps.runs import PlannedRun
from umbel.simulation.sweeps.shares import runs_at_once
from umbel.simulation.sweeps.summary import by_setting, summarise, with_figures
from umbel.simulation.sweeps.work import WorkMeter, config_key, timed
from umbel.units import format_bytes, format_count, format_some

_MAX_WARNINGS = 10


def drive_sweep(options: SweepOptions, grid: SettingGrid) -> SweepResult:
    """Run what the sweep's folder lacks. No process is left when this returns or raises."""
    began = time.monotonic()
    with SweepFolder.claim(options.out, grid.base.name) as folder:
        driver = _SweepDriver(options, grid, folder)
        try:
            runs = driver.run()
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"What the sweep did so far is in {folder.path}")
            vars(interrupt)[RESUMABLE] = folder.path
            raise
    target = read_target(options.target) if options.target else None
    return SweepResult(
        runs=runs,
        summary=tuple(map(summarise, by_setting(runs))),
        findings=tuple(text for text, _ in findings_on(runs, target, stops_at_target=True)),
        target=options.target,
        folder=folder.path,
        wall_seconds=time.monotonic() - began,
    )


class _SweepDriver:
    def __init__(self, options: SweepOptions, grid: SettingGrid, folder: SweepFolder) -> None:
        self._options, self._grid, self._folder = options, grid, folder
        self._observer = options.observer or SweepObserver()
        self._warnings: set[str] = set()
        self._record, self._runs = plan_runs(folder, options, grid)

    def run(self) -> tuple[SweepRun, ...]:
        for run in self._runs:
            run.read_ending()
        self._folder.write(self._record)
        self._remark_on_settings()
        due = [run for run in self._runs if run.state == "unfinished"]
        with EngineServer(self._runs[0].settings) as server, ExitStack() as stack:
            if due:
                server.open()
                self._calibrate(due, server)
            for run in self._runs:
                run.settings = timed(run.settings, self._record.calibration)
            self._run_due(due, server, stack)
        if all(isinstance(run.error, InputError) for run in self._runs):
            raise next(run.error for run in self._runs if isinstance(run.error, InputError))
        count = len(self._grid.settings)
        runs = tuple(self._result(run) for n in range(count) for run in self._runs[n::count])
        self._check_target()
        return runs

    def _check_target(self) -> None:
        """Raise if no finished run reports the target's metric, as `simulate` does."""
        errors = []
        for run in (run for run in self._runs if run.state == "done"):
            try:
                reached_in(self._options.target, run.rounds(), self._folder.path)
            except InputError as error:
                errors.append(error)
            else:
                return
        if errors:
            raise errors[0]

    def _run_due(self, due: Sequence[PlannedRun], server: EngineServer, stack: ExitStack) -> None:
        options, runs = self._options, [run for run in due if run.state == "unfinished"]
        settings, parallel = [run.settings for run in runs], options.parallel or 1
        if runs and not options.parallel:
            flags, has_gpu = self._grid.varied_flags, bool(visible_cards())
            parallel = runs_at_once(settings, flags, server.memory_bytes, has_gpu=has_gpu)
        kept = len(self._runs) - len(due)
        self._observer.started(len(self._runs), kept, min(parallel, len(runs)))
        if server.obstacle and options.verbose:
            self._notify(f"each run makes some imports again, since {server.obstacle}")
        for run in due:
            if run.state == "failed":
                self._ended(run)
        variables = {}
        if any(each.options.uses_ray and not each.options.ray_address for each in settings):
            variables = stack.enter_context(private_ray(settings[0].cores))
        runner = SweepRunner(
            server,
            variables,
            RunCallbacks(self._progressed, self._ended, self._warned, self._notify),
        )
        runner.run(
            runs,
            parallel,
            None if options.parallel else stack.enter_context(self._folder.scratch()),
        )

    def _remark_on_settings(self) -> None:
        fleets = {id(run.settings.fleet): run.settings.fleet for run in self._runs}.values()
        for remark in dict.fromkeys(text for f in fleets if f for text in f.remarks):
            self._notify(remark)
        free_bytes, options = self._grid.first.memory_bytes, self._options
        if isinstance(options.memory, int) and options.memory > free_bytes:
            self._notify(f"--memory is more than is free; using {format_bytes(free_bytes)}")
        if others := len(self._record.runs) - len(self._runs):
            count = format_count(others, "further run")
            self._notify(f"the folder has {count}, which umbel report shows with these")

    def _calibrate(self, due: Sequence[PlannedRun], server: EngineServer) -> None:
        """Give each config on a fleet its factors. A run whose pilot fails has failed."""
        if not (on_fleet := [run for run in due if run.settings.fleet]):
            return
        first = next(each.simulation for each in self._grid.settings if each.simulation.fleet)
        meter = WorkMeter(replace(first, project=self._grid.base), self._record.calibration)
        if missing := meter.missing(run.settings for run in on_fleet):
            self._observer.calibrating()
            meter.measure(missing, server)
            meter.remember(lambda text: self._notify(text, is_warning=True))
        if meter.calibration.train:
            self._record.calibration = meter.calibration
            self._folder.write(self._record)
        for run in on_fleet:
            if error := meter.errors.get(config_key(run.settings.project)):
                run.state, run.error = "failed", error
        self._explain_factors(meter.calibration)

    def _explain_factors(self, calibration: WorkFactors) -> None:
        """Say which values make training take longer or shorter, if any do."""
        base, keys = self._grid.base.run_config, self._grid.varied_keys
        projects = (setting.simulation.project for setting in self._grid.settings)
        factors = {
            tuple(project.run_config[name] for name in keys): calibration.factors(key)[0]
            for project in projects
            if (key := config_key(project)) in calibration.train
        }
        if set(factors.values()) <= {1}:
            return
        places = list(range(len(keys)))
        for place in reversed(range(len(keys))):  # leave out each key that the factors do not need
            rest = [n for n in places if n != place]
            pairs = {(tuple(values[n] for n in rest), f) for values, f in factors.items()}
            places = rest if rest and len(pairs) == len(dict(pairs)) else places
        scaled = dict.fromkeys(
            f"{factor:g}x as long with {label_of({keys[n]: values[n] for n in places})}"
            for values, factor in factors.items()
            if factor != 1
        )
        reference = label_of({keys[n]: base[keys[n]] for n in places})
        self._notify(
            f"the fleet's times are taken to be for {reference}; "
            f"training takes {format_some(list(scaled), 8)}"
        )

    def _progressed(self, run: PlannedRun, progress: Progress) -> None:
        listed = run.listed
        started = SweepRun(settings=listed.settings, seed=listed.seed, folder=run.folder.path)
        self._observer.progressed(started, progress)

    def _ended(self, run: PlannedRun) -> None:
        error = str(run.error) if run.error and not run.folder.manifest_path.exists() else None
        if error != run.listed.error:
            run.listed.error = error
            self._folder.write(self._record)
        if len(self._runs) > 1 and (file := run.state_file):
            self._warned(
                run,
                f"clients keep state in files, such as {file}, so unless the app clears those, "
                "each run begins with an earlier one's; keep it in context.state",
            )
        self._observer.run_ended(self._result(run))

    def _result(self, run: PlannedRun) -> SweepRun:
        result = SweepRun(
            settings=storable(run.values),
            seed=run.listed.seed,
            folder=run.folder.path,
            state=run.state,
            weights_sha256=run.weights_sha256,
            error=str(run.error) if run.error else None,
            timing=run.timing,
        )
        target = self._options.target
        return with_figures(result, run.rounds(), read_target(target) if target else None)

    def _warned(self, run: PlannedRun, text: str) -> None:
        """Pass on a run's warning, unless another has had the same but for its numbers."""
        kind = re.sub(r"s? \d[\d., ]*", " ", text)
        if kind in self._warnings or len(self._warnings) > _MAX_WARNINGS:
            return
        self._warnings.add(kind)
        text = f"with {run_label(run.values, run.listed.seed)}: {text}"
        if len(self._warnings) > _MAX_WARNINGS:
            text = "further warnings are in each run's events.jsonl"
        self._notify(text, is_warning=True)

    def _notify(self, text: str, *, is_warning: bool = False) -> None:
        self._observer.noticed(Notice(round=0, text=text, is_warning=is_warning))
