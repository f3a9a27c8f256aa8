"""Worker processes, and the policies that decide what runs on them."""
