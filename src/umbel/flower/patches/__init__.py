"""Every change to Flower, and every use of one of its private names.

tests/flower/test_private_names.py fails, with the name, when Flower moves one.
"""
