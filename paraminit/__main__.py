import sys

from paraminit.recipe.cli import main

sys.exit(main())
