"""`umbel plan`, and the flags and tables that it shares with `umbel cocoa`."""
