"""The completion time of a training run on a given set of devices."""
