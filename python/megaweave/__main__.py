"""`python -m megaweave` is the same as `megaweave`."""

import sys

from megaweave.cli import main

sys.exit(main())
