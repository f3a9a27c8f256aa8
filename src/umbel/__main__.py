"""Where the `umbel` command, and `python -m umbel`, begin."""

import sys


def main() -> None:
    """Run the command line. Ctrl-C may come while it is still being imported."""
    try:
        if "--debug" in sys.argv:
            from umbel.runtime.debugger import restart_to_hash_like_a_worker

            restart_to_hash_like_a_worker()
        from umbel.cli import main as cli

        cli.main()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
