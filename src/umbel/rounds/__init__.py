"""The round loop, and the account of each round."""
