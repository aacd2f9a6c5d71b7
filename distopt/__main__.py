"""`python -m distopt`, the same as the `distopt` command."""

import sys

from distopt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
