"""Batched clients, against Flower, a plain training loop and pfl."""
