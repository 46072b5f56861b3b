"""`python -m syntaxjax`."""

import sys

from syntaxjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
