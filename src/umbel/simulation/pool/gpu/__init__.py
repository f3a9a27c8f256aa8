"""Shares a machine's GPUs among the workers and the ServerApp."""
