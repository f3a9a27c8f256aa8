"""Encodes messages, weights and the server's state, and reads what a message holds."""
