"""The Ray backend, which runs a local pool on each machine of a Ray cluster."""
