"""Readers for the examples that users train on: LIBSVM, and tables of text."""
