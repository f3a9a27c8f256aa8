"""`umbel cluster`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import umbel
from umbel.cli.cluster.node import NoSeed, refuse_both_seeds
from umbel.cli.cluster.orders import extend_command, start_command
from umbel.cli.flags import with_flags
from umbel.cli.options import Json
from umbel.cli.text import note, print_json, print_result, printable
from umbel.cluster.demo.options import LocalClusterOptions
from umbel.errors import InputError, RunError
from umbel.files import check_new, write_new
from umbel.units import format_some

_Directory = Annotated[Path, Argument(metavar="DIR", hidden=True)]
_Folder = Annotated[Path, Argument(metavar="DIR/NAME", hidden=True)]
_Run = Annotated[str | None, Option(metavar="NAME", help="An earlier run.  [default: the last]")]
_Voters = Annotated[
    int | None, Option(metavar="N", help="How many of the first nodes vote.  [default: 1, 3 or 5]")
]
_LocalLedger = Annotated[
    str | None, Option(metavar="etcd|sqlite", help="[default: etcd, if it is installed]")
]


def init_command(
    directory: _Directory,
    node: Annotated[
        list[str],
        Option(metavar="NAME[=HOST:PORT]", help="A node. One without an address only dials out."),
    ],
    ledger: Annotated[
        str, Option(metavar="etcd|sqlite", help="With sqlite, the voters are on one machine.")
    ] = "etcd",
    voters: _Voters = None,
    lease: Annotated[
        str, Option(metavar="TIME", help="How long a silent aggregator keeps its role.")
    ] = "3s",
    etcd: Annotated[
        list[str] | None, Option(metavar="URL", help="An etcd that you run. May be repeated.")
    ] = None,
    etcd_ca: Annotated[Path | None, Option(metavar="FILE", help="That etcd's authority.")] = None,
    etcd_cert: Annotated[Path | None, Option(metavar="FILE", help="A client certificate.")] = None,
    etcd_key: Annotated[Path | None, Option(metavar="FILE", help="Its key.")] = None,
    as_json: Json = False,
) -> None:
    """Write a folder for each node, with its certificates.

    Node i has partition-id i. A voter also takes the two ports after its own, for etcd.

    \b
    Example:
      umbel cluster init lab --node pi-1=10.0.0.1:7100 --node pi-2=10.0.0.2:7100 \\
          --node pi-3=10.0.0.3:7100 --node laptop
    """
    from umbel.cli.cluster.tables import print_new_cluster

    nodes = umbel.init_cluster(
        directory,
        map(_name_and_address, node),
        ledger=ledger,
        voters=voters,
        lease=lease,
        etcd=etcd,
        etcd_ca=etcd_ca,
        etcd_cert=etcd_cert,
        etcd_key=etcd_key,
    )
    if as_json:
        print_json({"nodes": nodes})
    else:
        print_new_cluster(directory, nodes, has_own_etcd=ledger == "etcd" and not etcd)


def add_command(
    directory: _Directory,
    node: Annotated[str, Option(metavar="NAME[=HOST:PORT]", help="The new node.")],
    voter: Annotated[bool, Option("--voter", help="Let it vote and aggregate.")] = False,
    as_json: Json = False,
) -> None:
    """Add a node, also while training runs.

    \b
    Example:
      umbel cluster add lab --node phone
      umbel cluster add lab --node pi-4=10.0.0.4:7100 --voter
    """
    change = umbel.add_node(directory, *_name_and_address(node), voter=voter)
    if voter and len(change.told + change.unreached) == 1:
        print(
            "warning: with two voters, training stops if either does; add a third", file=sys.stderr
        )
    text = f"Wrote {change.node.folder}, for partition {change.node.partition}."
    print_result(
        change, f"{text} Copy it to its device, and start `umbel node` there.", as_json=as_json
    )


def revoke_command(
    directory: _Directory,
    name: Annotated[str, Argument(hidden=True)],
    as_json: Json = False,
) -> None:
    """Shut the node NAME out for good.

    \b
    Example:
      umbel cluster revoke lab phone
    """
    change = umbel.revoke_node(directory, name)
    if not change.told:
        raise RunError(
            f"{name} is revoked in {directory}, but no voter has heard of that, since none "
            f"answers ({format_some(change.unreached)}); run this again once one is up"
        )
    print_result(
        change, f"Revoked {name}, and told {format_some(change.told, 7)}.", as_json=as_json
    )


def renew_command(
    directory: _Directory,
    name: Annotated[str, Argument(hidden=True)],
    as_json: Json = False,
) -> None:
    """Give the node NAME new keys, and shut out its old ones.

    The node keeps its partition and its state. It exits, and needs the new files to start again.

    \b
    Example:
      umbel cluster renew lab pi-2
      scp lab/_renewed/pi-2/* pi-2:pi-2/
    """
    renewal = umbel.renew_node(directory, name)
    if not renewal.told:
        print(
            f"warning: no voter answers ({format_some(renewal.unreached)}), so the old key works "
            f"until one hears of this, as it does when {name} starts with the new files",
            file=sys.stderr,
        )
    told = f", and told {format_some(renewal.told, 7)}" if renewal.told else ""
    text = (
        f"Renewed {name}{told}. Copy the files in {renewal.files} into its folder on its device, "
        "and start `umbel node` there again."
    )
    print_result(renewal, text, as_json=as_json)


def status_command(
    folder: _Folder,
    watch: Annotated[
        bool, Option("--watch", help="Keep it up to date until the run ends.")
    ] = False,
    export: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Write what was measured as a new fleet file."),
    ] = None,
    run: _Run = None,
    as_json: Json = False,
) -> None:
    """Show the roles, the round, the latencies and the profiles.

    \b
    Example:
      umbel cluster status lab/pi-1 --watch
      umbel cluster status lab/pi-1 --export fleet.toml
    """
    if watch and (as_json or export):
        raise InputError("--watch has no use with --json or --export; leave out one of them")
    if export:
        check_new(export, "--export", ".toml")
    from umbel.cli.cluster.tables import print_status, watch_status

    if watch:
        watch_status(lambda: umbel.cluster_status(folder, run=run))
        return
    status = umbel.cluster_status(folder, run=run)
    if export:
        write_new(export, status.fleet_file(), "--export")
        print(printable(f"Wrote {export}"), file=sys.stderr if as_json else sys.stdout)
        if unsure := [node.name for node in status.nodes if node.calls < 2]:
            note(
                f"the speed of {format_some(unsure)} is not known well, since that takes two "
                "rounds of training; export after more rounds, or with more clients in each"
            )
    if as_json:
        print_json(status)
    elif not export:
        print_status(status)


def pull_command(
    folder: _Folder,
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The file to write or replace.")],
    run: _Run = None,
    as_json: Json = False,
) -> None:
    """Fetch the weights of the last committed round.

    \b
    Example:
      umbel cluster pull lab/pi-1 --out model.safetensors
    """
    weights = umbel.pull_weights(folder, out, run=run)
    digest = (weights.weights_sha256 or "")[:16]
    text = f"Wrote {out}: round {weights.round:,}, SHA-256 {digest}"
    print_result(weights, text, as_json=as_json)


@with_flags(LocalClusterOptions)
def local_command(
    directory: _Directory,
    app: Annotated[Path, Option("--app", metavar="APP", help="The Flower app.")],
    *,
    no_seed: NoSeed = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run your app on real nodes on this machine, with delayed links.

    DIR is a new folder, which gets a folder and a log for each node. It needs no root.

    \b
    Example:
      umbel cluster local lab --app my-app --nodes 5 --latency 80ms
      umbel cluster local lab --app my-app --fleet round-trips.csv --run-config 'rounds=10'
    """
    refuse_both_seeds(options["seed"], no_seed)
    from umbel.cli.cluster.node_display import NodeDisplay
    from umbel.cli.cluster.tables import print_local_run

    run = umbel.run_local_cluster(directory, app, observer=NodeDisplay(), **options)
    if as_json:
        print_json(run)
    else:
        print_local_run(run, has_target=options["target"] is not None)


def demo_command(ledger: _LocalLedger = None) -> None:
    """Watch four nodes move their aggregator, and outlive its death.

    They are real processes on this machine, with delayed links. It takes under a minute.

    \b
    Example:
      umbel cluster demo
    """
    from umbel.cli.cluster.tables import print_story

    umbel.cluster_demo(ledger=ledger, show=print_story)


def _name_and_address(text: str) -> tuple[str, str | None]:
    name, equals, address = text.partition("=")
    if ":" in name:
        raise InputError(f'--node is "{text}"; write NAME=HOST:PORT, or NAME alone')
    return name.strip(), address if equals else None


HELP = """Set up real devices, and look at their training.

\b
Example:
  umbel cluster init lab --node pi-1=10.0.0.1:7100 --node laptop
  umbel cluster status lab/laptop
"""
COMMANDS: dict[str, Callable[..., None]] = {
    "init": init_command,
    "add": add_command,
    "revoke": revoke_command,
    "renew": renew_command,
    "start": start_command,
    "extend": extend_command,
    "status": status_command,
    "pull": pull_command,
    "local": local_command,
    "demo": demo_command,
}
