"""How many devices to use: channels, rounds, completion time, and pilots."""
