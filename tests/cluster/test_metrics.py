import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import umbel
from tests.cluster.lab import loopback_nodes, stateful_app
from umbel.cluster.demo.local_cluster import free_ports

PAGE = Path(__file__).parents[2] / "docs/cluster-monitoring.md"


def scrape(port):
    """Each sample's value, by its name and its labels' values."""
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_nodes_serve_the_documented_metrics_and_log_in_json(make_app, make_pair):
    train = "print('at', round); metrics['secret'] = 1 / (round * client - 2)"
    lab = make_pair(stateful_app(make_app, needs=2, train=train), rounds=4)
    ports = dict(zip("ab", free_ports(), strict=False))
    lab.allow(3)
    for name, port in ports.items():
        lab.start_nodes(name, flags=["--metrics", f"127.0.0.1:{port}", "--log-format", "json"])
    lab.wait_until(
        lambda: all(e and e[-1]["round"] == 3 for e in (lab.events(n, "round") for n in "ab"))
    )
    lab.wait_until(lambda: ("umbel_peer_latency_seconds", "b") in scrape(ports["a"]))
    a, b = scrape(ports["a"]), scrape(ports["b"])
    lab.finish()

    assert (a["umbel_role", "aggregator"], a["umbel_role", "voter"]) == (1, 0)
    assert (b["umbel_role", "aggregator"], b["umbel_role", "client"]) == (0, 1)
    assert a["umbel_round_duration_seconds_count",] == 3
    assert a["umbel_commit_duration_seconds_count",] >= 9
    assert a["umbel_sent_bytes_total",] > b["umbel_received_bytes_total",] > 0
    assert a["umbel_received_bytes_total",] > b["umbel_sent_bytes_total",] > 0
    for node in (a, b):
        assert (node["umbel_round",], node["umbel_lag_rounds",]) == (3, 0)
        assert node["umbel_call_failures_total", "raised"] == node["umbel_reachable_voters",] == 1
    names = {re.sub("_(bucket|count|sum)$", "", key[0]) for key in a}
    documented = set(re.findall(r"umbel_[a-z_]+", PAGE.read_text()))
    assert {re.sub("(?<=^umbel_process_).*", "", name) for name in names} == documented

    records = list(map(json.loads, lab.output_of("b").splitlines()))
    assert {record["node"] for record in records} == {"b"}
    assert [r["message"] for r in records if r["source"] == "app"][:2] == ["at 1", "at 2"]
    (error,) = (record for record in records if record["level"] == "ERROR")
    assert (error["round"], "\nZeroDivisionError" in error["message"]) == (2, True)
    assert records[-1]["message"].startswith("The run is complete, after 4 rounds.")


def test_address_that_is_taken_or_malformed_stops_the_node_before_it_joins(make_app):
    (node,) = umbel.init_cluster("c", loopback_nodes(1), ledger="sqlite")
    path = make_app().path
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(umbel.InputError, match=f"--metrics cannot listen on {address}: Addr"):
            umbel.run_node(node.folder, path, metrics=address)
    with pytest.raises(umbel.InputError, match='--metrics is "9464"; give HOST:PORT'):
        umbel.run_node(node.folder, path, metrics="9464")
    assert not Path("c/n0/runs").exists()


def test_node_without_metrics_does_not_import_their_library():
    code = "import sys, umbel.cluster.lifecycle; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
