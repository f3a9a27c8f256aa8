"""Run folders that earlier releases wrote still open."""

import json
import shutil
from pathlib import Path

import pytest

import umbel
from tests.apps import (
    Recorder,
)


def test_stored_run_of_format_1_gives_its_profiles(make_app):
    shutil.copytree(Path(__file__).parent / "stored" / "format-1" / "run", "old")
    assert len(make_app().simulate(2, profiles="old").rounds) == 2


def test_stored_checkpoint_of_format_1_is_resumed():
    shutil.copytree(Path(__file__).parent / "stored" / "format-1", "stored")
    options = {"fleet": "stored/fleet.toml", "select": "utility", "deadline": "auto"}
    notices = Recorder()
    result = umbel.simulate(
        "stored/app", out="stored/run", resume=True, observer=notices, **options
    )
    assert "resuming after round 2" in notices.notices
    assert len(result.rounds) == 4
    assert result.weights()["w"] == pytest.approx(
        json.loads(Path("stored/weights.json").read_text())
    )
