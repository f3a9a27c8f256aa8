"""The names that `umbel` offers. docs/api.md lists them."""

from umbel.cluster.admin.api import (
    add_node,
    cluster_status,
    extend_run,
    init_cluster,
    pull_weights,
    renew_node,
    revoke_node,
    start_run,
)
from umbel.cluster.api import run_node
from umbel.cluster.demo.api import cluster_demo, run_local_cluster
from umbel.cluster.results import (
    ClusterNode,
    ClusterStatus,
    LocalRun,
    NodeStatus,
    PlacedOrder,
    Renewal,
    RosterChange,
    Weights,
)
from umbel.cocoa.api import predict
from umbel.cocoa.results import HeldOut, Predictions
from umbel.errors import InputError, PrivacyError, RunError, UmbelError
from umbel.fleet.api import FleetSummary, describe_fleet, fleet_presets, import_pings
from umbel.planning.api import plan, sweep_plan, train_cocoa
from umbel.planning.results import (
    AppPlan,
    Cohort,
    Deadline,
    Evidence,
    MonteCarlo,
    Pilot,
    Plan,
    Share,
    Speedup,
    Sweep,
    Timing,
    Training,
    Trial,
)
from umbel.planning.scenario import Scenario
from umbel.report.plans import draw_plan, draw_plan_figures
from umbel.report.runs.api import write_report
from umbel.report.runs.results import Report, ReportedRun
from umbel.report.splits import draw_split
from umbel.rounds.resumable import resumable
from umbel.runs.events import BufferedRound, CallSummary, Failure, Notice, Progress, Round, Start
from umbel.runs.observer import Observer
from umbel.runs.target import Reached
from umbel.scaffold.writer import new
from umbel.selection.score import Candidate
from umbel.simulation.api import simulate
from umbel.simulation.plan_app import plan_app
from umbel.simulation.result import Simulation
from umbel.simulation.scripts.api import run
from umbel.simulation.sweeps.api import sweep
from umbel.simulation.sweeps.observer import SweepObserver
from umbel.simulation.sweeps.results import SettingSummary, Spread, SweepResult, SweepRun
from umbel.splitting.firmware.api import export_split
from umbel.splitting.firmware.results import Firmware
from umbel.splitting.models.data_file import DataFile
from umbel.splitting.plan.results import LayerCut, NodeCost, SplitPlan
from umbel.splitting.runtime.api import run_split, split_demo
from umbel.splitting.runtime.results import FireAlarm, MoteTraffic, SplitRun
from umbel.splitting.search.api import cost_split, plan_split, split_figures, split_tradeoff
from umbel.splitting.search.results import RegularCost, SplitFigures, TradeoffPoint
from umbel.splitting.semantic.api import semantic_split
from umbel.splitting.semantic.results import SemanticPoint, SemanticSplit

__all__ = [
    "AppPlan",
    "BufferedRound",
    "CallSummary",
    "Candidate",
    "ClusterNode",
    "ClusterStatus",
    "Cohort",
    "DataFile",
    "Deadline",
    "Evidence",
    "Failure",
    "FireAlarm",
    "Firmware",
    "FleetSummary",
    "HeldOut",
    "InputError",
    "LayerCut",
    "LocalRun",
    "MonteCarlo",
    "MoteTraffic",
    "NodeCost",
    "NodeStatus",
    "Notice",
    "Observer",
    "Pilot",
    "PlacedOrder",
    "Plan",
    "Predictions",
    "PrivacyError",
    "Progress",
    "Reached",
    "RegularCost",
    "Renewal",
    "Report",
    "ReportedRun",
    "RosterChange",
    "Round",
    "RunError",
    "Scenario",
    "SemanticPoint",
    "SemanticSplit",
    "SettingSummary",
    "Share",
    "Simulation",
    "Speedup",
    "SplitFigures",
    "SplitPlan",
    "SplitRun",
    "Spread",
    "Start",
    "Sweep",
    "SweepObserver",
    "SweepResult",
    "SweepRun",
    "Timing",
    "TradeoffPoint",
    "Training",
    "Trial",
    "UmbelError",
    "Weights",
    "add_node",
    "cluster_demo",
    "cluster_status",
    "cost_split",
    "describe_fleet",
    "draw_plan",
    "draw_plan_figures",
    "draw_split",
    "export_split",
    "extend_run",
    "fleet_presets",
    "import_pings",
    "init_cluster",
    "new",
    "plan",
    "plan_app",
    "plan_split",
    "predict",
    "pull_weights",
    "renew_node",
    "resumable",
    "revoke_node",
    "run",
    "run_local_cluster",
    "run_node",
    "run_split",
    "semantic_split",
    "simulate",
    "split_demo",
    "split_figures",
    "split_tradeoff",
    "start_run",
    "sweep",
    "sweep_plan",
    "train_cocoa",
    "write_report",
]
