"""Models of how long a transfer takes on a radio channel with Rayleigh fading, one per file."""
