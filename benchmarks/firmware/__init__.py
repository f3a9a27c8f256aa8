"""Builds and runs exported firmware: on this machine, in simavr, and in QEMU."""
