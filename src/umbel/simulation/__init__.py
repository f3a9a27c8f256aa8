"""Wires an app to workers on this machine."""
