"""`umbel cluster` and `umbel node`: the commands for real devices."""
