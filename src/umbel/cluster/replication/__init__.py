"""Commits checkpoints, keeps them on a majority of the voters, and gives out their weights."""
