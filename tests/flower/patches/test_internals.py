"""What Umbel relies on in Flower beyond its public API. A failure here names what has moved."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import flwr
import numpy as np
import pytest
from flwr.app import Array, Error, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

import umbel
from umbel.flower.app.identity import act_as
from umbel.flower.patches import internals
from umbel.flower.patches.aggregation.install import guarded_names
from umbel.flower.patches.internals import set_message_id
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
GATHER = "client_instructions max_workers timeout"
MEAN = "records weighting_metric_name"
REPLACED = {
    "flwr.server.server:fit_clients": f"{GATHER} group_id",
    "flwr.server.server:evaluate_clients": f"{GATHER} group_id",
    "flwr.server.server:reconnect_clients": GATHER,
    "flwr.server.compat.app:run_fl": "server config",
    "flwr.server:SimpleClientManager.sample": "self num_clients min_num_clients criterion",
    "flwr.server:SimpleClientManager.wait_for": "self num_clients timeout",
    "flwr.server:History.add_loss_distributed": "self server_round loss",
    "flwr.server:History.add_loss_centralized": "self server_round loss",
    "flwr.server:History.add_metrics_distributed": "self server_round metrics",
    "flwr.server:History.add_metrics_distributed_fit": "self server_round metrics",
    "flwr.server:History.add_metrics_centralized": "self server_round metrics",
    "flwr.server:Server.fit": "self num_rounds timeout",
    "flwr.server:Server.evaluate_round": "self server_round timeout",
    "flwr.server:Server._get_initial_parameters": "self server_round timeout",
    "flwr.server.compat.app_utils:_update_client_manager": "grid client_manager f_stop c_done",
    "flwr.server.workflow:DefaultWorkflow.__call__": "self grid context",
    "flwr.server.workflow.default_workflows:default_init_params_workflow": "grid context",
    "flwr.server.workflow.default_workflows:default_evaluate_workflow": "grid context",
    "flwr.server:Server.fit_round": "self server_round timeout",
    "flwr.server.strategy.aggregate:aggregate": "results",
    "flwr.server.strategy.aggregate:aggregate_inplace": "results",
    "flwr.server.strategy.aggregate:aggregate_median": "results",
    "flwr.server.strategy.aggregate:aggregate_trimmed_avg": "results proportiontocut",
    "flwr.server.strategy.aggregate:aggregate_krum": "results num_malicious to_keep",
    "flwr.server.strategy.aggregate:aggregate_bulyan": (
        "results num_malicious aggregation_rule aggregation_rule_kwargs"
    ),
    "flwr.server.workflow.default_workflows:default_fit_workflow": "grid context",
    "flwr.server.strategy.aggregate:weighted_loss_avg": "results",
    "flwr.serverapp.strategy:FedAvg._check_and_log_replies": "self replies is_train validate",
    "flwr.serverapp.strategy.fedavg:validate_message_reply_consistency": (
        "replies weighted_by_key check_arrayrecord"
    ),
    "flwr.serverapp.strategy.strategy_utils:aggregate_arrayrecords": MEAN,
    "flwr.serverapp.strategy.strategy_utils:aggregate_metricrecords": MEAN,
    "flwr.app:Array.numpy": "self",
    "flwr.app:Array.from_numpy_ndarray": "ndarray",
    "flwr.supercore.differential_privacy:get_norm": "input_arrays",
    "flwr.serverapp.strategy.strategy_utils:sample_nodes": "grid min_available_nodes sample_size",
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
    assert added == ["flwr.supercore.object_ref"]


@pytest.mark.parametrize("name", sorted(IMPORTED))
def test_imported_name_is_still_there(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", REPLACED)
def test_function_that_umbel_replaces_takes_the_same_arguments(name):
    assert " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters) == REPLACED[name]


def test_screened_methods_take_the_arguments_that_their_guards_pass_on():
    methods = [getattr(o, name) for o, name, _ in guarded_names() if isinstance(o, type)]
    assert {" ".join(inspect.signature(method).parameters) for method in methods} == {
        "self server_round replies",
        "self server_round results failures",
        "self replies is_train validate",
    }


def test_only_the_guarded_modules_hold_sample_nodes():
    package = importlib.import_module("flwr.serverapp.strategy")
    holders = {name for name, member in vars(package).items() if hasattr(member, "sample_nodes")}
    assert holders == {"strategy_utils", "fedavg", "fedxgb_cyclic"}


def test_round_loop_takes_the_arguments_of_strategy_start():
    def arguments(function, skip):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()][skip:]

    assert arguments(StrategyAdapter.__init__, 3) == arguments(Strategy.start, 1)


def test_umbels_grid_has_all_that_flowers_asks_for():
    assert Grid.__abstractmethods__ <= set(vars(UmbelGrid)), f"Flower {flwr.__version__}"


def test_message_id_can_be_set_and_the_task_identity_names_the_sender():
    act_as(41)
    message = Message(RecordDict(), 5, "train")
    set_message_id(message, "first")
    assert (message.metadata.message_id, message.metadata.src_node_id) == ("first", 41)


def test_message_can_be_built_with_given_metadata():
    act_as(41)
    metadata = Message(RecordDict(), 5, "train").metadata
    assert internals.new_message(metadata, RecordDict()).metadata is metadata
    assert internals.new_message(metadata, Error(3, "why")).error.reason == "why"


@pytest.mark.parametrize(
    ("module", "attribute"),
    [
        ("flwr.serverapp.strategy", "train_metrics_aggr_fn"),
        ("flwr.serverapp.strategy", "evaluate_metrics_aggr_fn"),
        ("flwr.serverapp.strategy", "weighted_by_key"),
        ("flwr.server.strategy", "fit_metrics_aggregation_fn"),
        ("flwr.server.strategy", "evaluate_metrics_aggregation_fn"),
    ],
)
def test_fedavg_has_the_attribute_that_the_guards_read(module, attribute):
    assert attribute in vars(importlib.import_module(module).FedAvg())


def test_array_has_no_attribute_hooks_that_the_patch_for_spilling_would_replace():
    assert not {"__getattr__", "__getstate__"} & vars(Array).keys()


def test_array_has_no_fields_but_those_that_umbel_fills():
    assert set(vars(Array(np.zeros(1)))) == {"dtype", "shape", "stype", "data", "_is_dirty"}
