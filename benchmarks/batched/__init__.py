"""Compares batched clients with Flower, a plain training loop and pfl."""
