"""A plan as C."""
