"""Umbel's benchmark suites. docs/benchmarks.md gives their method and their results."""
