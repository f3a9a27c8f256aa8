"""Every change that Umbel makes to Flower, and every use of one of Flower's private names.

A function named `patch_...` changes Flower for the whole process. Other packages get private names
from `internals.py`, and names that differ between Flower's versions from `versions.py`. `needs.py`
lists them all, and on an untested version `check.py` says which of them have gone.
"""
