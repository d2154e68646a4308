"""`python -m tests.databases [NAME...]` runs the cases of the named entries, by default all."""

import argparse
import functools
import sys

from tests.databases.running import DATABASES, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*")
parser.add_argument("--most", type=int, help="cases of each entry, chosen at random")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
show = functools.partial(print, flush=True)
counts = run(options.names or DATABASES, show, options.most, options.seed)
print(", ".join(f"{counts[kind]} {kind}" for kind in ("exact", "different", "raise plainly")))
sys.exit(counts["different"] > 0 or not counts["exact"])
