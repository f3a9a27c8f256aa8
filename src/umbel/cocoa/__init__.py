"""CoCoA: losses, local solvers, and the loop that joins the devices' updates."""
