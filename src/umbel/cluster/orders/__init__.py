"""What a standing node does beyond one run: take orders, and hand out earlier runs' weights."""
