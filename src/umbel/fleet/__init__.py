"""Devices, the links between them, and the files that describe both."""
