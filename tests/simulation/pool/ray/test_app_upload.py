import os
import shutil

import pytest

from umbel.errors import InputError, RunError
from umbel.simulation.pool.ray import app_upload
from umbel.simulation.pool.ray.app_upload import AppListing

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
    listing, copy = AppListing.take(app), tmp_path / "copy"
    listing.unpack(listing.pack(), copy)
    assert {str(p.relative_to(copy)) for p in copy.rglob("*") if p.is_file()} == KEPT
    assert os.access(copy / "app.py", os.X_OK)


def is_taken_for_the_app(listing, folder):
    """As if another machine had `folder` at the app's path."""
    return listing.matches(listing._replace(directory=folder).digests_here())


@pytest.mark.parametrize("text", ["rate = 0.2", "rate = 0.15", "", None])
def test_copy_with_other_settings_is_not_taken_for_the_app(app, tmp_path, text):
    listing, copy = AppListing.take(app), shutil.copytree(app, tmp_path / "copy")
    assert is_taken_for_the_app(listing, copy)
    (copy / "settings.yaml").unlink()
    if text is not None:
        (copy / "settings.yaml").write_text(text)
    assert not is_taken_for_the_app(listing, copy)


def test_large_file_of_the_same_size_and_date_is_compared_by_its_content(app, tmp_path):
    (app / "images.bin").write_bytes(bytes(3 * 10**6))
    listing, copy = AppListing.take(app), shutil.copytree(app, tmp_path / "copy")
    (copy / "images.bin").write_bytes(bytes(3 * 10**6 - 1) + b"1")
    shutil.copystat(app / "images.bin", copy / "images.bin")
    assert not is_taken_for_the_app(listing, copy)


def test_files_on_a_shared_disk_are_not_hashed(app):
    assert AppListing.take(app).digests_here() == {}


def test_file_that_the_app_writes_during_the_run_does_not_count(app):
    listing = AppListing.take(app)
    (app / "données/a b.csv").write_text("one more line")
    assert is_taken_for_the_app(listing, app)


def test_code_that_changes_during_the_run_is_refused(app, tmp_path):
    listing = AppListing.take(app)
    (app / "app.py").write_text("rate = 0.2")
    assert not is_taken_for_the_app(listing, app)
    with pytest.raises(RunError, match="has changed"):
        listing.unpack(listing.pack(), tmp_path / "copy")


def test_folder_that_is_too_large_is_refused_with_its_largest_file(app, monkeypatch):
    monkeypatch.setattr(app_upload, "MAX_BYTES", 100)
    (app / "images.bin").write_bytes(bytes(101))
    with pytest.raises(InputError, match=r"images\.bin the largest"):
        AppListing.take(app).pack()
