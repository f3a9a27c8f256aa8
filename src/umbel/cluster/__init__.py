"""Runs a Flower app on real devices, with no fixed server.

Every node runs the ClientApp. A few are also voters: they elect a leader, which runs the ServerApp,
and they keep its checkpoints, so that another can take over. `node.py` puts the parts together.
"""
