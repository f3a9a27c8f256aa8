from pathlib import Path

import pytest
from flwr.common.config import get_fused_config_from_dir, parse_config_args
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.apps import PYPROJECT
from umbel import InputError
from umbel.flower.app.project import read_project

TEXT = PYPROJECT + 'name = "é"\nfast = false\nmodel.depth = 2\n'


def read(text=TEXT, overrides=None):
    Path("pyproject.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_project(Path(), overrides)


@pytest.mark.parametrize(
    "pairs",
    ["", "rounds=3", 'name="a b=c" fraction=1e-3', "name='say \"hi\"' fast=true", "model.depth=-4"],
)
def test_run_config_is_what_flower_makes_of_it(pairs):
    ours = read(overrides=pairs).run_config
    assert ours == get_fused_config_from_dir(Path(), parse_config_args([pairs]))


def test_file_saved_on_windows_reads_the_same():
    assert read("\ufeff" + TEXT.replace("\n", "\r\n")) == read()


def test_overrides_come_as_a_mapping_a_file_or_several_texts():
    Path("more.TOML").write_text("rounds = 7\n[model]\ndepth = 5\n")
    expected = read(overrides={"rounds": 7, "model": {"depth": 5}})
    assert expected.overrides == {"rounds": 7, "model.depth": 5}
    for overrides in ("more.TOML", Path("more.TOML"), ["rounds=1", "rounds = 7 model.depth=5"]):
        assert read(overrides=overrides) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("name=resnet", "cannot read name=resnet; .* text in quotes"),
        ("rounds=3 fast", "cannot read 'fast'"),
        ("rounds=3,fast=true", "cannot read rounds=3,fast=true"),
        ("round=3", '"round" is not in .* did you mean "rounds"'),
        ("rounds=[1]", '"rounds" is of type list'),
        ({"rounds": None}, '"rounds" is of type NoneType'),
        ("absent.toml", "cannot read absent.toml"),
    ],
)
def test_bad_override_is_refused_with_its_cause(overrides, message):
    with pytest.raises(InputError, match=message):
        read(overrides=overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[project]\nname = 'x'", "is not a Flower app"),
        ("tool = 1", '"tool" must be a section'),
        (TEXT + "oops\n", r"not valid TOML: .*line 19"),
        (TEXT.replace("clientapp", "client"), 'has no "clientapp"'),
        (TEXT.replace("server:app", "server.py"), "has serverapp = 'server.py'"),
    ],
)
def test_bad_file_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_folder_without_an_app_points_to_umbel_new():
    with pytest.raises(InputError, match=r"has no pyproject\.toml.*umbel new"):
        read_project(Path())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["rounds", "name", "=", " ", '"', "'", "\\", "1", ".", "\n"])))
def test_any_text_is_read_or_refused(pieces):
    try:
        config = read(overrides="".join(pieces)).run_config
    except InputError as error:
        assert str(error).startswith("--run-config: ")  # noqa: PT017
    else:
        assert config.keys() == read().run_config.keys()
