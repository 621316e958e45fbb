"""`python -m prestomap.pipeline` is the `prestomap` command."""

from prestomap.pipeline.commands.cli import main

if __name__ == "__main__":
    main()
