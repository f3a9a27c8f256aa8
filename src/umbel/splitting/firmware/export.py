"""Writes a plan's firmware to a new folder."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from umbel.errors import DiskError, InputError
from umbel.splitting.firmware.codegen import generate_files
from umbel.splitting.firmware.library import as_library
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.firmware.results import Firmware
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.fixed_point import calibrate
from umbel.splitting.models.labels import predicted_classes
from umbel.splitting.plan.overflow import check_fits
from umbel.splitting.plan.plan import AnyPlan, GraphPlan
from umbel.splitting.plan.summary import summarise

_MAX_WARNINGS = 3


def export(
    plan: AnyPlan, samples: ExampleSet | None, folder: Path, *, is_library: bool
) -> Firmware:
    """Generate the firmware and write it to `folder`. With `samples`, it is first quantised."""
    summary = summarise(plan)
    check_fits(summary)
    integers = agreement = largest_error = None
    if samples:
        exact = plan.network.scores(samples.inputs)
        if isinstance(plan, GraphPlan):
            plan = replace(plan, network=calibrate(plan.network, samples.inputs))
        else:
            integers = IntegerNetwork.of(plan.network, samples.inputs)
        rounded = (integers or plan.network).scores(samples.inputs)
        largest_error = float(np.abs(exact - rounded).max())
        if exact.shape[1] > 1:
            agreement = float(np.mean(predicted_classes(exact) == predicted_classes(rounded)))
    texts, warnings = generate_files(plan, summary, integers)
    texts = as_library(plan, texts) if is_library else texts
    _write(folder, texts)
    return Firmware(
        folder=folder,
        files=tuple(texts),
        plan=summary,
        agreement=agreement,
        largest_error=largest_error,
        remarks=(*(samples.remarks if samples else ()), *warnings[:_MAX_WARNINGS]),
    )


def _write(folder: Path, texts: dict[str, str]) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists already; give --out a new or empty folder")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None
    try:
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        # A partial export is useless, and would block the next one.
        for path in {folder / Path(name).parts[0] for name in texts}:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        raise DiskError(f"cannot write {folder}: {error.strerror}") from None
