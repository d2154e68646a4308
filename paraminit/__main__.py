"""The entry point of `python -m paraminit`."""

import sys

from paraminit.cli.commands import main

sys.exit(main())
