"""Pages that show results. Each is one HTML file that needs no network."""
