"""Simulated time and bytes to a target accuracy, with selection, buffering and compression."""
