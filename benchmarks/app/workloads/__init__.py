"""The benchmark's workloads. Nothing here knows which engine runs it."""
