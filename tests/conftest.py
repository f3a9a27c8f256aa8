import gc
import itertools
import os
import shutil
from contextlib import nullcontext

import psutil
import pytest
from hypothesis import settings

from tests import warm_start
from tests.apps import App
from tests.scripts import write_script

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
# The tests' arrays are small, and a pool of threads would spin on the cores that other tests need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the imported libraries from the garbage collector, which Flower calls for each array."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Begin with the longest test. As the last, it would leave a core idle for a minute."""
    items.sort(key=lambda item: item.path.name != "test_tutorial.py")


@pytest.fixture(scope="session", autouse=True)
def warm_processes():
    with warm_start.enabled():
        yield


@pytest.fixture(autouse=True)
def fresh_processes_where_marked(request):
    is_marked = request.node.get_closest_marker("fresh_processes")
    with warm_start.disabled() if is_marked else nullcontext():
        yield


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def make_app(tmp_path, tmp_path_factory, monkeypatch):
    """Writes apps. Afterwards, their runs must have left no child and no temporary file."""
    temporary_files = tmp_path_factory.mktemp("t")  # short, since sockets go there
    monkeypatch.setenv("TMPDIR", str(temporary_files))
    numbers = itertools.count(1)
    children = set(psutil.Process().children(recursive=True))
    yield lambda **parts: App(tmp_path / f"app{next(numbers)}", **parts)
    new_children = set(psutil.Process().children(recursive=True)) - children
    assert {child.pid for child in new_children} <= warm_start.template_pids()
    # PyTorch keeps a cache there under any engine.
    assert [p for p in temporary_files.iterdir() if not p.name.startswith("torchinductor")] == []


@pytest.fixture(scope="session")
def etcd():
    if not shutil.which("etcd"):
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack("needs etcd, which `make test` installs")


@pytest.fixture
def pin_cores():
    """Confines this process, and those that it starts, to a number of cores."""
    allowed = os.sched_getaffinity(0)

    def pin(count):
        if len(allowed) < count:
            pytest.skip(f"needs {count} cores")
        os.sched_setaffinity(0, sorted(allowed)[:count])

    yield pin
    os.sched_setaffinity(0, allowed)


@pytest.fixture
def make_script(make_app):
    """Writes a script beside an app, and returns the app."""

    def make(body):
        write_script(app := make_app(), body)
        return app

    return make
