"""Shows a simulation in Jupyter: its progress, and its result."""
