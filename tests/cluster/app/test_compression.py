from tests import compressed


def test_seeded_cluster_has_the_simulators_weights_and_bytes(make_app, make_pair):
    app = make_app(**compressed.parts())
    lab = make_pair(app)
    lab.start_nodes("a", flags=["--compress", "top10%"])
    lab.start_nodes("b")  # a node that only trains needs no flag
    simulated = app.simulate(2, run_config={"rounds": 3}, compress="top10%")
    assert lab.finish() == simulated.weights_sha256
    assert [(e["download_bytes"], e["upload_bytes"]) for e in lab.events("a", "round")] == [
        (finished.download_bytes, finished.upload_bytes) for finished in simulated.rounds
    ]
