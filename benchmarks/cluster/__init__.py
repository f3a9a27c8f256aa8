"""The benchmarks of a cluster, and the laboratory that its tests share with them."""
