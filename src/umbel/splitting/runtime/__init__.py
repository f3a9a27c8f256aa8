"""Motes that carry out a plan by sending each other packets."""
