import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from umbel.cli.main import app

ROOT = get_command(app)
HEAVY = {"flwr", "grpc", "numba", "numpy", "onnx", "plotly", "pydantic", "rich", "scipy", "torch"}


def walk(command=ROOT, words=()):
    yield words
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, (*words, name))


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def parse(words):
    """Check the flags and the arguments, and run nothing."""
    command = ROOT
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("umbel", words)


@pytest.mark.parametrize("words", list(walk()), ids=" ".join)
def test_help_has_an_example_that_the_command_takes(words):
    shown = CliRunner().invoke(app, [*words, "--help"]).stdout
    block = re.search(r"Examples?:\n((?: +\S.*\n)+)", shown)[1].replace("\\\n", "")
    examples = [shlex.split(line.partition(" > ")[0]) for line in block.splitlines()]
    assert any(example[: len(words) + 1] == ["umbel", *words] for example in examples)
    for program, *arguments in examples:
        if program == "umbel":
            parse(arguments)


def test_help_imports_nothing_heavy():
    finished = python(
        "import atexit, sys; from umbel.__main__ import main; sys.argv[1:] = ['--help'];"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    assert "simulate" in finished.stdout
    # The Typer that Flower 1.22 pins imports Rich by itself.
    typers = {"rich"} & set(python("import sys, typer; print(*sys.modules)").stdout.split())
    assert set(finished.stderr.split()) & {*HEAVY, "umbel.api"} == typers


def test_ctrl_c_during_the_first_import_gives_no_traceback():
    finished = python("""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupter:
    def find_spec(name, path=None, target=None):
        if name not in ("umbel", "umbel.__main__"):
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupter)
from umbel.__main__ import main
main()
""")
    assert (finished.returncode, finished.stderr) == (130, "Interrupted.\n")
