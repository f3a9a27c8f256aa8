"""A worker that leaks memory is replaced, and a worker that only caches data is kept."""

import pytest

from tests.apps import profiles


@pytest.mark.parametrize(
    ("clients", "options"),
    [(2, {}), (2, {"profiling": False}), (20, {"memory": "1GB", "run_config": "rounds=1"})],
)
def test_leaking_worker_is_recycled(make_app, clients, options):
    app = make_app(top="hoard = []", train="hoard.append(fill(50)); note('held', len(hoard))")
    app.simulate(clients, **{"workers": 1, "run_config": "rounds=10", **options})
    assert len(app.notes("held")) == 20
    assert 3 <= max(app.notes("held")) <= 9
    assert app.observer.failures == []


def test_cache_of_each_clients_data_is_no_leak_while_memory_is_plentiful(make_app):
    app = make_app(
        top="load = __import__('functools').cache(lambda client: note('loads') or fill(40))",
        train="load(client)",
    )
    app.simulate(10, workers=1, memory="2GB")
    assert len(app.notes("loads")) == 10


def test_data_that_a_worker_loads_once_is_no_leak(make_app):
    app = make_app(top="data = []", train="data or data.append(fill(400))")
    assert {call["worker"] for call in profiles(app.simulate(10, workers=1))} == {1}
