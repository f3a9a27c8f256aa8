"""Searches for the placement of the weights that costs the worst node least."""
