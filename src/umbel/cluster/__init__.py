"""Wires an app to real nodes. docs/architecture.md says how the parts fit."""
