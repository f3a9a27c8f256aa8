"""`umbel sweep`, and what it prints."""
