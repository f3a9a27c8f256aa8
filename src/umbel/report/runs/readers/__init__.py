"""Read the folder of a simulation or of a cluster node, without changing it."""
