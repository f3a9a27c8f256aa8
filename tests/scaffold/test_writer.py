import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from flwr.cli.config_utils import load_and_validate

import umbel
from tests.apps import run_umbel

ROOT = Path(__file__).parents[2]
TEMPLATES = ("numpy", "pytorch", "batched", "loop", "cocoa")


@pytest.mark.parametrize("template", ["numpy", "pytorch", "loop"])
def test_template_learns_the_digits(template):
    result = umbel.simulate(umbel.new("Mön app", template), clients=100)
    assert result.rounds[-1].metrics["server"]["accuracy"] > 0.9
    assert not any(r.failed or r.failed_evaluations for r in result.rounds)


@pytest.mark.parametrize("template", TEMPLATES)
def test_template_is_an_app_that_flower_accepts(template):
    name = f"my-{template}"  # Flower imports the package, and would find another test's again
    config, *_ = load_and_validate(umbel.new(name, template) / "pyproject.toml")
    assert config["project"]["name"] == name


def test_templates_are_typed():
    apps = [umbel.new(f"my-{template}", template).absolute() for template in TEMPLATES]
    mypy = [sys.executable, "-m", "mypy", *(f"--package=my_{template}" for template in TEMPLATES)]
    environment = {**os.environ, "MYPYPATH": os.pathsep.join(map(str, apps))}
    checked = subprocess.run(mypy, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("folder", "package"),
    [
        ("numpy", "numpy_app"),
        ("class", "class_app"),
        ("2026 trial", "app_2026_trial"),
        ("試", "app"),
    ],
)
def test_package_gets_a_name_that_can_be_imported(folder, package):
    assert (umbel.new(folder) / package / "client_app.py").is_file()


def test_folder_with_files_is_left_alone():
    Path("mine.txt").write_text("draft")
    with pytest.raises(umbel.InputError, match="exists already"):
        umbel.new(".")
    assert [path.name for path in Path().iterdir()] == ["mine.txt"]


def test_unknown_template_exits_2_and_lists_the_known():
    finished = run_umbel("new", "app", "--template", "keras")
    assert finished.returncode == 2
    assert (
        finished.stderr
        == 'error: --template is "keras"; choose batched, cocoa, loop, numpy or pytorch\n'
    )


@pytest.mark.fresh_processes
def test_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT]
    subprocess.run(build, check=True)
    with zipfile.ZipFile(*Path("dist").iterdir()) as wheel:
        wheel.extractall("site")
    assert Path("site/umbel/py.typed").exists()
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    run_umbel("new", "app", env=environment, check=True)
    with Path("app/app/client_app.py").open("a") as module:
        module.write("import umbel; print(umbel.__file__)\n")
    finished = run_umbel("simulate", "app", "--clients", 10, env=environment, check=True)
    assert str(tmp_path / "site/umbel") in finished.stderr
    assert "Finished 20 rounds" in finished.stdout
