"""Umbel's side of Flower: it loads an app, encodes its messages, and patches Flower itself."""
