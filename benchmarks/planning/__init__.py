"""The planner's and CoCoA's benchmarks."""
