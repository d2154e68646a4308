import sys

from paraminit.cli.commands import main

sys.exit(main())
