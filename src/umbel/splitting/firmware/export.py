"""Writes a plan's firmware to a new folder."""

from pathlib import Path

import numpy as np

from umbel.errors import DiskError, InputError
from umbel.splitting.firmware.codegen import generate_files
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.firmware.results import Firmware
from umbel.splitting.models.examples import ExampleSet, predicted_classes
from umbel.splitting.plan.overflow import check_fits
from umbel.splitting.plan.plan import NetworkPlan
from umbel.splitting.plan.summary import summarise

_MAX_WARNINGS = 3


def export(plan: NetworkPlan, samples: ExampleSet | None, folder: Path) -> Firmware:
    """Generate the firmware and write it to `folder`. For int8, `samples` calibrate the ranges."""
    summary = summarise(plan)
    check_fits(summary)
    integers = agreement = largest_error = None
    if plan.precision == "int8":
        assert samples is not None
        integers = IntegerNetwork.of(plan.network, samples.inputs)
        exact, rounded = plan.network.scores(samples.inputs), integers.scores(samples.inputs)
        largest_error = float(np.abs(exact - rounded).max())
        if exact.shape[1] > 1:
            agreement = float(np.mean(predicted_classes(exact) == predicted_classes(rounded)))
    texts, avr_warnings = generate_files(plan, integers)
    _write(folder, texts)
    return Firmware(
        folder=folder,
        files=tuple(texts),
        plan=summary,
        agreement=agreement,
        largest_error=largest_error,
        remarks=(*(samples.remarks if samples else ()), *avr_warnings[:_MAX_WARNINGS]),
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
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        for name in texts:  # a partial export is useless, and would block the next one
            (folder / name).unlink(missing_ok=True)
        raise DiskError(f"cannot write {folder}: {error.strerror}") from None
