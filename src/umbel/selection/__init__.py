"""Pure policies: which clients train, when a round ends, and which node aggregates."""
