"""Run the `tokenmill` command as `python -m tokenmill`."""

from tokenmill.cli import main

if __name__ == "__main__":
    main()
