"""Loads a Flower app, seeds it, and runs its ClientApp."""
