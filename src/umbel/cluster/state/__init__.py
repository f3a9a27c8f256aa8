"""What a node knows about its run: the records, their files, and the live state."""
