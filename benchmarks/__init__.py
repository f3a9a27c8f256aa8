"""Umbel against stock Flower and against the floor. docs/benchmarks.md has the method."""
