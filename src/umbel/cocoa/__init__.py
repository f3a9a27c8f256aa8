"""CoCoA, a distributed trainer of linear models: losses, local solvers and the round loop."""
