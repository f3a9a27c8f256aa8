"""Only the patches rely on Flower beyond its public API, and all that they rely on is checked."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

from flwr.app import Error, Message, RecordDict
from flwr.serverapp.strategy import Strategy

import umbel
from umbel.flower.app.identity import act_as
from umbel.flower.patches import internals, needs, versions
from umbel.flower.patches.aggregation.install import guarded_names
from umbel.rounds.message_api import StrategyAdapter
from umbel.runtime.grid import UmbelGrid

SOURCE = Path(umbel.__file__).parent
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}
TREES = {
    file.relative_to(SOURCE).as_posix(): ast.parse(file.read_text(encoding="utf-8"))
    for file in SOURCE.rglob("*.py")
}
OUTSIDE_PATCHES = {file: t for file, t in TREES.items() if not file.startswith("flower/patches/")}
PRIVATE_FIELDS = {"_message_id", "_is_dirty", "_check_and_log_replies", "_check_key_fn"}


def flower_imports(tree):
    """Yield the module and the name of each import from Flower. A plain `import` has no name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "flwr":
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((a.name, None) for a in node.names if a.name.partition(".")[0] == "flwr")


def assigned_owners(tree):
    """Yield each `X` of `X.name = ...`, `vars(X)[...] = ...` and `setattr(X, ...)`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=ast.Name(id=owner), ctx=ast.Store())
                | ast.Subscript(
                    value=ast.Call(func=ast.Name(id="vars"), args=[ast.Name(id=owner)]),
                    ctx=ast.Store(),
                )
                | ast.Call(func=ast.Name(id="setattr"), args=[ast.Name(id=owner), *_])
            ):
                yield owner


IMPORTED = {f"{m}.{name}" for tree in TREES.values() for m, name in flower_imports(tree) if name}
CHECKED = {
    *(f"{module}.{name}" for module, names in needs.NAMES.items() for name in names.split()),
    *(f"{module}.{name}" for module, names in needs.PARAMETERS.items() for name in names),
    *(f"{module}.{name}" for module, names in needs.SCRIPT_PARAMETERS.items() for name in names),
}


def test_only_the_patches_import_flowers_private_modules():
    imports = ((file, m) for file, tree in OUTSIDE_PATCHES.items() for m, _ in flower_imports(tree))
    assert [(file, module) for file, module in imports if module not in PUBLIC] == []


def test_only_the_patches_name_flowers_private_fields():
    names = (
        (file, node.attr if isinstance(node, ast.Attribute) else node.value)
        for file, tree in OUTSIDE_PATCHES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Constant)
    )
    assert [(file, name) for file, name in names if name in PRIVATE_FIELDS] == []


def test_only_the_patches_change_flowers_classes_and_modules():
    for file, tree in OUTSIDE_PATCHES.items():
        flowers = {name for _, name in flower_imports(tree)} | set(internals.__all__)
        assert not flowers & set(assigned_owners(tree)), file


def test_internals_add_only_the_app_loader_to_what_importing_flower_loads():
    code = (
        "import sys, flwr; before = set(sys.modules); import umbel.flower.patches.internals; "
        "print(*(name for name in set(sys.modules) - before if name.startswith('flwr')))"
    )
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(added) <= {"flwr.supercore.object_ref"}


def is_checked(name):
    return any(f"{checked}.".startswith(f"{name}.") for checked in CHECKED)


def test_every_import_from_flower_is_checked_on_an_untested_version():
    assert sorted(name for name in IMPORTED if not is_checked(name)) == []


def test_every_name_that_has_moved_or_been_added_is_checked():
    names = (name.replace(":", ".") for name in versions.MOVED | versions.ADDED)
    assert [name for name in names if not is_checked(name)] == []


def test_every_guarded_function_is_checked():
    known = {name.rpartition(".")[2] for name in CHECKED}.union(*needs.AGGREGATION_METHODS.values())
    assert {name for _, name, _ in guarded_names()} <= known


def test_round_loop_takes_the_arguments_of_strategy_start():
    def arguments(function, skip):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()][skip:]

    assert arguments(StrategyAdapter.__init__, 3) == arguments(Strategy.start, 1)


def test_umbels_grid_has_the_methods_that_the_check_takes_it_to_have():
    assert set(vars(UmbelGrid)) >= needs.GRID_METHODS


def test_message_can_be_built_with_given_metadata():
    act_as(41)
    metadata = Message(RecordDict(), 5, "train").metadata
    assert internals.new_message(metadata, RecordDict()).metadata is metadata
    assert internals.new_message(metadata, Error(3, "why")).error.reason == "why"
