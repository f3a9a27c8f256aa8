"""Runs a plan on motes (simulated sensor nodes) that send each other packets."""
