import inspect
import pickle
import typing
from dataclasses import KW_ONLY, dataclass, replace

import pytest
import typer
from typer.testing import CliRunner

import umbel
from umbel.cli.flags import with_flags
from umbel.errors import InputError
from umbel.options import Option, declared_options, takes_options
from umbel.simulation.options import SimulationOptions
from umbel.units import parse_bytes


@dataclass(frozen=True)
class Brewing:
    leaves: str
    _: KW_ONLY
    pot_size: Option[int | str | None, int | None] = Option(
        None, "The size of the pot.", "SIZE", parse_bytes, default_text="one cup"
    )
    milk: Option[bool, bool] = Option(True, "Leave out the milk.")
    sugar: Option[bool, bool] = Option(False, "Add sugar.")


@takes_options(Brewing)
def brew(options: Brewing) -> Brewing:
    """Brew tea.

    Args:
        {options}
    """
    return options


def run_command(*arguments):
    results, app = [], typer.Typer(rich_markup_mode=None, add_completion=False)

    @app.command()
    @with_flags(Brewing)
    def command(leaves: str, **options):
        results.append(brew(leaves, **options))

    return CliRunner().invoke(app, arguments), results


def test_one_declaration_gives_a_checked_keyword():
    assert list(inspect.signature(brew).parameters) == ["leaves", "pot_size", "milk", "sugar"]
    assert typing.get_type_hints(brew)["pot_size"] == int | str | None
    assert brew("green", pot_size="2kB").pot_size == 2000
    assert (brew("green").pot_size, brew("green").milk) == (None, True)
    with pytest.raises(InputError, match='--pot-size is "big"'):
        brew("green", pot_size="big")
    with pytest.raises(TypeError, match=r"^brew\(\) got an unexpected keyword argument 'lemon'"):
        brew("green", lemon=True)


def test_one_declaration_gives_a_flag():
    _, results = run_command("green", "--pot-size", "2kB", "--no-milk", "--sugar")
    assert results == [Brewing("green", pot_size=2000, milk=False, sugar=True)]
    assert run_command("green")[1] == [Brewing("green")]


def test_one_declaration_gives_both_helps():
    assert "    pot_size: The size of the pot. By default, one cup." in brew.__doc__
    assert "    milk: If False: leave out the milk." in brew.__doc__
    text = " ".join(run_command("--help")[0].output.split())
    assert "--pot-size SIZE The size of the pot. [default: one cup]" in text
    assert "--no-milk Leave out the milk." in text


def test_checked_options_of_a_simulation_survive_a_copy_and_a_pickle():
    times = {"max_latency": "0.01ms", "deadline": "auto", "move_above": "never", "example_time": 0}
    options = SimulationOptions(
        "app", fleet="phones", memory="3GB", over_select="30%", backend="Ray", out="run", **times
    )
    assert (options.memory, options.over_select, options.max_latency) == (3e9, 0.3, 1e-5)
    assert replace(options) == options == pickle.loads(pickle.dumps(options))


def test_simulate_explains_each_of_its_keywords():
    keywords = list(inspect.signature(umbel.simulate).parameters)
    assert len(keywords) == len(declared_options(SimulationOptions)) + len(
        ["app", "server_app", "client_app", "observer"]
    )
    assert [name for name in keywords if f"\n    {name}: " not in umbel.simulate.__doc__] == []
