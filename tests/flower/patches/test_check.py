"""The check of an untested Flower says exactly what has changed."""

import sys

import pytest
from flwr.app import Array, Metadata, MetricRecord
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy, fedprox

from umbel.flower.patches.check import Mismatch, find_mismatches
from umbel.flower.patches.versions import find

START = "self, grid, initial_arrays, num_rounds=3, timeout=3600, train_config=None, "
START += "evaluate_config=None, evaluate_fn=None"


def fatal():
    mismatches = find_mismatches()
    assert all(mismatch.is_fatal for mismatch in mismatches)
    return [mismatch.text for mismatch in mismatches]


def test_installed_flower_has_all_that_umbel_needs():
    assert find_mismatches(runs_script=True) == []


@pytest.mark.parametrize(
    "name",
    [
        "flwr.server.compat.app_utils:_update_client_manager",
        "flwr.server.strategy.aggregate:aggregate_krum",
        "flwr.server:Server._get_initial_parameters",
        "flwr.server:History",
        "flwr.common.constant:ErrorCode.NODE_UNAVAILABLE",
    ],
)
def test_name_that_is_gone_is_named_once(monkeypatch, name):
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    is_nested = "." in name.partition(":")[2]
    monkeypatch.delattr(find(name.rpartition(".")[0] if is_nested else owner), attribute)
    assert fatal() == [f"{owner}.{attribute} is missing"]


def test_module_that_is_gone_is_named_in_place_of_its_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr.server.workflow.constant", None)
    assert fatal() == ["the module flwr.server.workflow.constant is missing"]


@pytest.mark.parametrize(
    "parameters",
    [
        START.replace("grid", "driver"),
        START.replace("=3,", "=5,"),
        START.replace("train_config", "*, train_config"),
        START.replace(", evaluate_fn=None", ""),
        START + ", *, context",
    ],
    ids=["renamed", "other default", "keyword only", "removed", "required"],
)
def test_changed_parameters_are_shown_beside_the_expected(monkeypatch, parameters):
    monkeypatch.setattr(Strategy, "start", eval(f"lambda {parameters}: None"))
    assert fatal() == [
        f"flwr.serverapp.strategy.Strategy.start takes ({parameters}), "
        f"where Umbel expects ({START})"
    ]


def test_new_optional_parameter_is_only_a_warning(monkeypatch):
    monkeypatch.setattr(Strategy, "start", eval(f"lambda {START}, patience=0: None"))
    text = "flwr.serverapp.strategy.Strategy.start has gained (patience=0), which Umbel does not"
    assert find_mismatches() == [Mismatch(f"{text} support yet", is_fatal=False)]


def test_strategy_that_samples_by_itself_is_only_a_warning(monkeypatch):
    monkeypatch.setattr(fedprox, "sample_nodes", print, raising=False)
    (mismatch,) = find_mismatches()
    assert (mismatch.is_fatal, "fedprox sample nodes" in mismatch.text) == (False, True)


def test_each_strategys_aggregation_is_looked_at(monkeypatch):
    monkeypatch.setattr(legacy_strategies.Krum, "aggregate_fit", lambda self, results: None)
    (text,) = fatal()
    assert text.startswith("flwr.server.strategy.Krum.aggregate_fit takes (self, results)")


def test_renamed_attribute_of_a_strategy_is_found(monkeypatch):
    def init(self, stock=FedAvg.__init__):
        stock(self)
        self.weight_key = vars(self).pop("weighted_by_key")

    monkeypatch.setattr(FedAvg, "__init__", init)
    assert fatal() == [
        "objects of flwr.serverapp.strategy.FedAvg have no attribute weighted_by_key"
    ]


def test_new_attribute_of_a_record_is_found(monkeypatch):
    def init(self, stock=MetricRecord.__init__):
        stock(self)
        self.history = []

    monkeypatch.setattr(MetricRecord, "__init__", init)
    assert fatal() == [
        "objects of flwr.app.MetricRecord have an attribute history that Umbel cannot set"
    ]


def test_class_that_can_no_longer_be_made_is_reported(monkeypatch):
    monkeypatch.setattr(FedAvg, "__init__", lambda self, context: None)
    (text,) = fatal()
    assert "cannot be used as before" in text
    assert "'context'" in text


def test_new_abstract_method_of_the_grid_is_found(monkeypatch):
    monkeypatch.setattr(Grid, "__abstractmethods__", Grid.__abstractmethods__ | {"cancel"})
    assert fatal() == ["flwr.serverapp.Grid requires a method cancel, which Umbel's lacks"]


def test_new_field_and_hook_of_an_array_are_found(monkeypatch):
    def init(self, *args, stock=Array.__init__, **kwargs):
        stock(self, *args, **kwargs)
        self.codec = "raw"

    monkeypatch.setattr(Array, "__init__", init)
    monkeypatch.setattr(Array, "__getstate__", vars, raising=False)
    assert fatal() == [
        "objects of flwr.app.Array have an attribute codec that Umbel cannot set",
        "flwr.app.Array has a __getstate__, which Umbel's would replace",
    ]


def test_message_id_that_is_kept_elsewhere_is_found(monkeypatch):
    monkeypatch.setattr(Metadata, "message_id", "")
    assert fatal() == ["objects of flwr.app.Metadata no longer keep their id in _message_id"]
