"""How long a transfer takes under Rayleigh fading. Each model has a file."""
