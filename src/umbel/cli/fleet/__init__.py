"""`umbel fleet`: its commands, and the tables that they print."""
