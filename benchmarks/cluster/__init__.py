"""The cluster's benchmarks. The cluster's tests share their lab of real processes."""
