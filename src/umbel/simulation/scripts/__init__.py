"""`umbel run`: runs a script that calls Flower's `start_simulation` or `run_simulation`."""
