"""Probes between nodes, the gossip that rides on them, and what is measured from them."""
