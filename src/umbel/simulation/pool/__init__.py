"""Runs clients' calls on as many worker processes as fit, on this machine or on Ray."""
