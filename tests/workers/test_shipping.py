import os
import time

import pytest

from umbel.errors import InputError, RunError
from umbel.workers.remote import shipping
from umbel.workers.remote.shipping import Inventory

KEPT = {"app.py", "settings.yaml", "données/a b.csv"}
LEFT = {".git/HEAD", "env/pyvenv.cfg", "env/x.py", "old/run.json", "old/events.jsonl"}


@pytest.fixture
def app(tmp_path):
    for name in KEPT | LEFT:
        (path := tmp_path / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("rate = 0.1")
    return tmp_path / "app"


def test_copy_has_the_apps_files_and_no_environment_or_run(app, tmp_path):
    (app / "app.py").chmod(0o755)
    (app / "loop").symlink_to(app)
    inventory, copy = Inventory.take(app), tmp_path / "copy"
    inventory.unpack(inventory.pack(), copy)
    assert {str(p.relative_to(copy)) for p in copy.rglob("*") if p.is_file()} == KEPT
    assert os.access(copy / "app.py", os.X_OK)


@pytest.mark.parametrize("text", ["rate = 0.2", "rate = 0.15", ""])
def test_older_copy_with_other_settings_is_not_taken_for_the_app(app, text):
    inventory = Inventory.take(app)
    assert inventory.is_here()
    (app / "settings.yaml").write_text(text)
    os.utime(app / "settings.yaml", (0, 0))
    assert not inventory.is_here()


def test_file_that_the_app_writes_during_the_run_does_not_count(app):
    inventory = Inventory.take(app)._replace(taken_at=time.time() - 1)
    (app / "données/a b.csv").write_text("one more line")
    assert inventory.is_here()


def test_code_that_changes_during_the_run_is_refused(app, tmp_path):
    inventory = Inventory.take(app)
    (app / "app.py").write_text("rate = 0.2")
    assert not inventory.is_here()
    with pytest.raises(RunError, match="has changed"):
        inventory.unpack(inventory.pack(), tmp_path / "copy")


def test_folder_that_is_too_large_is_refused_with_its_largest_file(app, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_BYTES", 100)
    (app / "images.bin").write_bytes(bytes(101))
    with pytest.raises(InputError, match=r"images\.bin the largest"):
        Inventory.take(app).pack()
