"""Simulated time: how long each call would take on a fleet's devices and links."""
