"""The worker processes: how they are started and managed, and what runs in them."""
