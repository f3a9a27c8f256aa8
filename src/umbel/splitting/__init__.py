"""Split a neural network across tiny nodes: plan it, run it and write its firmware."""
