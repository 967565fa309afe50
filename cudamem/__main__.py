"""`python -m cudamem`, the same as the `cudamem` command."""

import sys

from cudamem.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
