"""Rules of the source's layout that neither ruff nor import-linter holds."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

import umbel

SOURCE = Path(umbel.__file__).parent
FILES = [path for path in SOURCE.rglob("*.py") if "templates" not in path.parts]


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(SOURCE)))
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("umbel", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["umbel"] = set()  # it hands out the public names lazily, so the commands can use them
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert len(order) == len(graph.modules)


def test_no_file_is_longer_than_400_lines():
    assert [path.name for path in FILES if len(path.read_bytes().splitlines()) > 400] == []


def test_every_path_of_make_quick_exists():
    tests = Path(__file__).parent
    makefile = (tests.parent / "Makefile").read_text().replace("\\\n", "")
    (paths,) = [line.split()[2:] for line in makefile.splitlines() if line.startswith("QUICK :=")]
    assert paths
    assert [path for path in paths if not (tests / path).exists()] == []
