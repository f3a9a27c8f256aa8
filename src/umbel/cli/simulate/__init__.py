"""`umbel simulate`, and what it prints."""
