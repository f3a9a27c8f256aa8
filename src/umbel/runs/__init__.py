"""The run folder, and the events that it records."""
