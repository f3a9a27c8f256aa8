"""`python -m umbel` is the `umbel` command."""

from umbel.cli.main import main

main()
