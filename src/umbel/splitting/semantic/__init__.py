"""Splits that change the network, so that sensors send less (Section VII of the paper)."""
