"""What a ClientApp keeps in its module does not make the weights depend on the workers."""

import pytest

SLOW = "time.sleep(0.005); "


def weights_on(app, workers):
    return app.simulate(6, workers=workers, client_cpus=0.1).weights_sha256


def test_generators_of_the_module_give_each_call_its_own_numbers(make_app):
    top = """
        import types
        NEW, OLD = np.random.default_rng(1), np.random.RandomState(1)
        HELD = {"sampler": types.SimpleNamespace(source=random.Random(1))}
    """
    draws = "[NEW.random(), OLD.rand(), HELD['sampler'].source.random()]"
    app = make_app(top=top, train=f"{SLOW}weights = np.array({draws}); note('drawn', [*weights])")
    assert weights_on(app, 1) == weights_on(app, 3)
    assert len(app.notes("drawn")) == 24
    assert len({number for drawn in app.notes("drawn") for number in drawn}) == 3 * 12


@pytest.mark.parametrize(
    ("top", "train"),
    [
        (
            "CACHE = {}",
            "scratch = CACHE[0] if CACHE else CACHE.setdefault(0, np.random.rand(3))\n"
            "scratch[:] = weights; weights = scratch + np.random.rand(3)",
        ),
        (
            "import functools\nscratch = functools.cache(lambda: np.random.rand(3))",
            "scratch()[:] = weights; weights = scratch() + np.random.rand(3)",
        ),
        (
            "SOURCE, ORDER = np.random.default_rng(1), None\n"
            "def order():\n global ORDER\n return (ORDER := ORDER or [*SOURCE.permutation(6)])",
            "weights = weights * order()[client] + SOURCE.random()",
        ),
    ],
    ids=["scratch model", "cached function", "partitions"],
)
def test_cache_that_is_filled_with_random_numbers_changes_nothing(make_app, top, train):
    app = make_app(top=top, train=SLOW + train)
    assert weights_on(app, 1) == weights_on(app, 3)
    assert not app.observer.notices


def test_cache_whose_random_values_matter_is_named(make_app):
    train = "weights += HEADS[0] if HEADS else HEADS.setdefault(0, np.random.rand(3))"
    app = make_app(top="HEADS = {}", train=train)
    weights_on(app, 1)
    assert "keeps random values in client:HEADS" in app.observer.notices


def test_call_that_only_loads_data_into_a_cache_runs_once(make_app):
    top = "DATA = {}\ndef load(client): return DATA.setdefault(client, np.ones(3))"
    app = make_app(top=top, train="note('ran'); weights += np.random.rand(3) * load(client)")
    weights_on(app, 2)
    assert len(app.notes("ran")) == 12


def test_generator_in_a_module_that_a_call_imports_changes_nothing(make_app):
    app = make_app(train=SLOW + "from task import source; weights += source.random()")
    (app.path / "task.py").write_text("import random\nsource = random.Random(0)")
    assert weights_on(app, 1) == weights_on(app, 3)
