"""Carries each call of the ClientApp from the leader to a client, and the reply back."""
