"""--compress on a cluster."""

import json
import tracemalloc
from pathlib import Path

from tests import compressed
from umbel.cluster.app.contents import read_reply

# The aggregator dies after the clients have answered round 2, and its successor asks them again.
CRASHING = """
    class Crashing(FedAvg):
        def aggregate_train(self, round, replies):
            round == 2 and crash_once("crash")
            return super().aggregate_train(round, replies)

    Crashing(fraction_evaluate=0).start(grid, model(first()), context.run_config["rounds"])
"""
# In round 4, one bit of a payload flips after its checksum is made.
DAMAGING = """
    if (client, round) == (1, 4):
        from umbel.flower.codec.compression import payloads
        intact = payloads.payload_of
        def damaged(*parts):
            payloads.payload_of = intact
            return (data := intact(*parts))[:-1] + bytes([data[-1] ^ 1])
        payloads.payload_of = damaged
"""


def test_seeded_cluster_equals_the_simulator_through_a_failover_and_damage(make_app, make_pair):
    app = make_app(**compressed.parts(train=DAMAGING, main=CRASHING))
    lab = make_pair(app, rounds=4)
    lab.start_nodes("a", flags=["--compress", "top10%"])
    lab.start_nodes("b")  # a node that only trains needs no flag
    weights_sha256 = lab.finish()
    assert len(lab.terms()) == 2
    assert "client 1 sent a compressed array that fails its checksum" in lab.output_of("a")
    simulated = app.simulate(2, run_config={"rounds": 4}, compress="top10%")
    assert app.final_failures() == [(4, 1, "error")]
    assert weights_sha256 == simulated.weights_sha256
    assert [(e["download_bytes"], e["upload_bytes"]) for e in lab.events("a", "round")] == [
        (finished.download_bytes, finished.upload_bytes) for finished in simulated.rounds
    ]


def test_nothing_is_allocated_for_a_size_that_a_reply_claims():
    (path := Path("reply")).write_text(json.dumps({"sizes": [10**9], "tree": {}}) + "\nshort")
    tracemalloc.start()
    try:
        fault, _ = read_reply(3, path, None, tuple)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
    assert fault.reason == "client 3 sent a reply that is malformed"
