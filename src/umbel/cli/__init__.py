"""The command line: one file for each command, and no logic.

A command calls its function as `umbel.NAME`, and imports its tables late, so that `--help` is
quick.
"""
