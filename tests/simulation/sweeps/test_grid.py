import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import umbel
from umbel.simulation.sweeps.folder import folder_name
from umbel.simulation.sweeps.grid import read_grid, split_variation
from umbel.simulation.sweeps.options import SweepOptions


@pytest.fixture
def app(make_app):
    path = make_app().path
    with (path / "pyproject.toml").open("a") as file:
        file.write('name = "a"\nwarm = false\nclients = 1\n')
    return path


def values_of(app, **options):
    return [setting.values for setting in read_grid(SweepOptions(app, **options)).settings]


@pytest.mark.parametrize(
    ("vary", "expected"),
    [
        ("fraction = 1, .5 ,1e-3,inf", [1, 0.5, 0.001, float("inf")]),
        ("""name=fedavg,1,"a,b", 'c d' ,\"\"""", ["fedavg", "1", "a,b", "c d", ""]),
        ("warm=true,False", [True, False]),
        ({"fraction": np.array([0.25, 0.5])}, [0.25, 0.5]),
        ({"rounds": range(1, 3)}, [1, 2]),
    ],
)
def test_values_take_the_type_of_the_keys_default(app, vary, expected):
    found = [next(iter(each.values())) for each in values_of(app, clients=1, vary=vary)]
    assert [(value, type(value)) for value in found] == [(v, type(v)) for v in expected]


def test_varied_flag_may_be_one_that_others_need_or_be_left_out(app):
    flags = ["fleet=phones", "--deadline=none,5s", "screening=false", "clients=7"]
    grid = read_grid(SweepOptions(app, vary="clients=2", vary_flag=flags, over_select="10%"))
    shared = {"clients": 2, "fleet": "phones", "screening": False, "--clients": 7}
    assert [s.values for s in grid.settings] == [shared | {"deadline": d} for d in (None, "5s")]
    assert [s.simulation.options.deadline for s in grid.settings] == [None, 5.0]
    assert (grid.first.clients, grid.first.project.run_config["clients"]) == (7, 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"vary": "fractoin=1,2"}, 'did you mean "fraction"'),
        ({"vary": "select=random"}, "give --vary-flag"),
        ({"vary": "fraction=0.1,O.2"}, "cannot be O.2; give a number"),
        ({"vary": "fraction=1,2 rounds=3"}, "a --vary of its own"),
        ({"vary": "name=a,b rounds=3"}, "cannot be b rounds=3"),
        ({"vary": "fraction=1,,2"}, "with commas between them"),
        ({"vary": 'name="a,b'}, "with commas between them"),
        ({"vary": "fraction"}, "with commas between them"),
        ({"vary": "fraction=nan"}, "cannot be nan"),
        ({"vary": "fraction=1,1.0"}, "the value 1.0 twice"),
        ({"vary": ["fraction=1", "fraction=2"]}, '"fraction" twice'),
        ({"vary": {"name": "ab"}}, "give a list of values"),
        ({"vary": {"name": [None]}}, "holds only numbers"),
        ({"vary": {"rounds": range(10**12)}, "seeds": 2}, "the most is 10,000"),
        ({"vary_flag": "selcet=random"}, 'did you mean "select"'),
        ({"vary_flag": "select=random,utilty"}, 'did you mean "utility"'),
        ({"vary_flag": "select=random,latency"}, "needs simulated devices"),
        ({"vary_flag": "seed=1,2"}, "give --seeds"),
        ({"vary_flag": "clients=2,3"}, "--clients is given twice"),
        ({"vary_flag": "threads=1,two"}, "--threads is 'two'"),
        ({"vary_flag": "batching=yes"}, "give true or false"),
        ({"vary_flag": "memory=1GB,1000MB"}, "twice"),
        ({"vary_flag": "fleet=phones,phoens"}, "phoens"),
        ({"run_config": "round=1"}, 'did you mean "rounds"'),
    ],
)
def test_mistake_is_refused_before_anything_is_written(app, options, expected):
    with pytest.raises(umbel.InputError, match=expected):
        umbel.sweep(app, 1, out="sweep", **options)
    assert not Path("sweep").exists()


def test_folder_names_are_safe_and_distinct():
    taken, values = set(), ["a", "A", "../x", "../y", "x" * 300, "https://me:secret@host", "é"]
    for value in values:
        taken.add(folder_name({"lr": 0.1, "name": value}, taken).lower())
    assert len(taken) == len(values)
    assert "lr=0.1,name=a" in taken
    assert not any("/" in name or "secret" in name or len(name) > 100 for name in taken)


@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=4, unique=True))
def test_any_texts_in_quotes_read_back(texts):
    quoted = (tomli_w.dumps({"v": text})[4:].strip() for text in texts)
    key, typed = split_variation(f"name={' , '.join(quoted)}", "--vary")
    assert (key, [tomllib.loads(f"v = {each}")["v"] for each in typed]) == ("name", texts)
