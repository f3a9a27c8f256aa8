"""What Umbel needs of Flower, under the names of its newest version. `check.py` looks for it.

A test holds that every import from Flower is listed here.
"""

NAMES = {
    "flwr.app": (
        "Array ArrayRecord ConfigRecord Context DEFAULT_TTL Error Message MessageType.EVALUATE "
        "MessageType.QUERY MessageType.TRAIN Metadata MetricRecord RecordDict UserConfig"
    ),
    "flwr.app.message.typeddict": "TypedDict",
    "flwr.client.mod": "LocalDpMod",
    "flwr.clientapp": "ClientApp",
    "flwr.clientapp.mod": "LocalDpMod",
    "flwr.common": "Code.OK FitRes Parameters log",
    "flwr.common.constant": (
        "ErrorCode.CLIENT_APP_CRASHED ErrorCode.CLIENT_APP_RAISED_EXCEPTION "
        "ErrorCode.MESSAGE_UNAVAILABLE ErrorCode.NODE_UNAVAILABLE ErrorCode.UNKNOWN "
        "NUM_PARTITIONS_KEY PARTITION_ID_KEY SUPERLINK_NODE_ID SType.NUMPY"
    ),
    "flwr.common.secure_aggregation.secaggplus_constants": "RECORD_KEY_CONFIGS",
    "flwr.common.serde": "recorddict_from_proto recorddict_to_proto",
    "flwr.compat.common.recorddict_compat": (
        "arrayrecord_to_parameters evaluateins_to_recorddict fitins_to_recorddict "
        "parameters_to_arrayrecord recorddict_to_evaluateres recorddict_to_fitres"
    ),
    "flwr.proto.node_pb2": "NodeInfo",
    "flwr.proto.recorddict_pb2": "RecordDict",
    "flwr.server": "ClientManager LegacyContext ServerConfig",
    "flwr.server.compat.app_utils": "start_update_client_manager_thread",
    "flwr.server.criterion": "Criterion",
    "flwr.server.strategy": "Strategy",
    "flwr.server.workflow": "SecAggPlusWorkflow",
    "flwr.server.workflow.constant": (
        "Key.CURRENT_ROUND Key.START_TIME MAIN_CONFIGS_RECORD MAIN_PARAMS_RECORD"
    ),
    "flwr.serverapp": "Grid ServerApp",
    "flwr.serverapp.exception": "InconsistentMessageReplies",
    "flwr.serverapp.strategy": "QFedAvg Result",
    "flwr.serverapp.strategy.dp_adaptive_clipping": "DifferentialPrivacyAdaptiveBase",
    "flwr.serverapp.strategy.dp_fixed_clipping": "DifferentialPrivacyFixedClippingBase",
    "flwr.supercore.constant": "NodeStatus.ONLINE SYSTEM_MESSAGE_TYPE",
    "flwr.supercore.logger": "console_handler.colored",
    "flwr.supercore.object_ref": "load_app",
    "flwr.supercore.run": "Run.create_empty",
    "flwr.supercore.task_identity": "TaskIdentity",
}
"""By module, the names that only have to exist."""

_GATHER = "client_instructions, max_workers, timeout"
_SAMPLE = "grid, min_available_nodes, sample_size"
_MEAN = "records, weighting_metric_name"

PARAMETERS = {
    "flwr.app": {"Array.numpy": "self", "Array.from_numpy_ndarray": "ndarray"},
    "flwr.server": {
        "History.add_loss_centralized": "self, server_round, loss",
        "History.add_loss_distributed": "self, server_round, loss",
        "History.add_metrics_centralized": "self, server_round, metrics",
        "History.add_metrics_distributed": "self, server_round, metrics",
        "History.add_metrics_distributed_fit": "self, server_round, metrics",
        "Server._get_initial_parameters": "self, server_round, timeout",
        "Server.evaluate_round": "self, server_round, timeout",
        "Server.fit": "self, num_rounds, timeout",
        "Server.fit_round": "self, server_round, timeout",
        "SimpleClientManager.sample": "self, num_clients, min_num_clients=None, criterion=None",
        "SimpleClientManager.wait_for": "self, num_clients, timeout=86400",
    },
    "flwr.server.compat.app": {"run_fl": "server, config"},
    "flwr.server.compat.app_utils": {
        "_update_client_manager": "grid, client_manager, f_stop, c_done"
    },
    "flwr.server.compat.grid_client_proxy": {"GridClientProxy": "node_id, grid, run_id"},
    "flwr.server.server": {
        "evaluate_clients": f"{_GATHER}, group_id",
        "fit_clients": f"{_GATHER}, group_id",
        "reconnect_clients": _GATHER,
        "run_fl": "server, config",
    },
    "flwr.server.strategy.aggregate": {
        "aggregate": "results",
        "aggregate_bulyan": "results, num_malicious, aggregation_rule, **aggregation_rule_kwargs",
        "aggregate_inplace": "results",
        "aggregate_krum": "results, num_malicious, to_keep",
        "aggregate_median": "results",
        "aggregate_trimmed_avg": "results, proportiontocut",
        "weighted_loss_avg": "results",
    },
    "flwr.server.workflow": {"DefaultWorkflow.__call__": "self, grid, context"},
    "flwr.server.workflow.default_workflows": {
        "default_evaluate_workflow": "grid, context",
        "default_fit_workflow": "grid, context",
        "default_init_params_workflow": "grid, context",
    },
    "flwr.serverapp.strategy": {
        "FedAvg._check_and_log_replies": "self, replies, is_train, validate=True",
        "Strategy.configure_evaluate": "self, server_round, arrays, config, grid",
        "Strategy.configure_train": "self, server_round, arrays, config, grid",
        "Strategy.start": (
            "self, grid, initial_arrays, num_rounds=3, timeout=3600, train_config=None, "
            "evaluate_config=None, evaluate_fn=None"
        ),
        "Strategy.summary": "self",
    },
    "flwr.serverapp.strategy.fedavg": {
        "sample_nodes": _SAMPLE,
        "validate_message_reply_consistency": "replies, weighted_by_key, check_arrayrecord",
    },
    "flwr.serverapp.strategy.fedxgb_cyclic": {"sample_nodes": _SAMPLE},
    "flwr.serverapp.strategy.strategy_utils": {
        "aggregate_arrayrecords": _MEAN,
        "aggregate_metricrecords": _MEAN,
        "sample_nodes": _SAMPLE,
    },
    "flwr.supercore.differential_privacy": {"get_norm": "input_arrays"},
}
"""By module, the functions that Umbel replaces or calls in Flower's place, and what they take."""

SCRIPT_PARAMETERS = {
    "flwr.server.server": {"init_defaults": "server, config, strategy, client_manager"},
    "flwr.simulation.run_simulation": {
        "run_simulation": (
            "server_app, client_app, num_supernodes, backend_name='ray', backend_config=None, "
            "enable_tf_gpu_growth=False, verbose_logging=False"
        )
    },
}
"""The same for `umbel run` alone. It supplies `start_simulation` whether or not Flower has one."""

AGGREGATION_METHODS = {
    "flwr.serverapp.strategy": {
        "aggregate_train": "self, server_round, replies",
        "aggregate_evaluate": "self, server_round, replies",
    },
    "flwr.server.strategy": {
        "aggregate_fit": "self, server_round, results, failures",
        "aggregate_evaluate": "self, server_round, results, failures",
    },
}
"""By package, the methods that are wrapped in every one of its strategies."""

ATTRIBUTES = {
    "flwr.server:SimpleClientManager": "clients",
    "flwr.server.strategy:FedAvg": (
        "evaluate_metrics_aggregation_fn fit_metrics_aggregation_fn fraction_fit "
        "min_available_clients min_fit_clients"
    ),
    "flwr.server.workflow:DefaultWorkflow": "evaluate_workflow fit_workflow",
    "flwr.serverapp.strategy:FedAvg": (
        "evaluate_metrics_aggr_fn fraction_train min_available_nodes min_train_nodes "
        "train_metrics_aggr_fn weighted_by_key"
    ),
    "flwr.serverapp.strategy:Result": (
        "arrays evaluate_metrics_clientapp evaluate_metrics_serverapp train_metrics_clientapp"
    ),
}
"""By class, the attributes that Umbel reads or sets in an object that is made without arguments."""

ARRAY_FIELDS = {"dtype", "shape", "stype", "data", "_is_dirty"}
MESSAGE_FIELDS = {"_metadata", "_content", "_error"}
RECORD_FIELDS = {"_check_key_fn", "_check_value_fn", "_data"}
VIEW_FIELDS = RECORD_FIELDS | {"recorddict", "allowed_type", "__orig_class__"}
"""All the attributes of the objects that Umbel builds without their constructors."""

GRID_METHODS = {
    *("create_message", "get_node_ids", "get_nodes", "pull_messages", "push_messages"),
    *("run", "send_and_receive", "set_run"),
}
"""All that Umbel's Grid has of Flower's."""

SAMPLING_MODULES = {"fedavg", "fedxgb_cyclic", "strategy_utils"}
"""The modules of `flwr.serverapp.strategy` in which `sample_nodes` is replaced."""
