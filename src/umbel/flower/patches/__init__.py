"""Every change that Umbel makes to Flower, and every use of one of Flower's private names.

A function named `patch_...` changes Flower for the whole process. Other packages get private names
from `internals.py`. When Flower moves one, tests/flower/patches/test_internals.py fails and says
which.
"""
