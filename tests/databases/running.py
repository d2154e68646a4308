"""Choose cases from the databases, and run them."""

import collections
import random

from tests.databases import modules, operators
from tests.databases.comparison import RaisesPlainly

DATABASES = {name: database for database in (operators, modules) for name in database.ENTRIES}


def run(names, on_difference, most=None, seed=0):
    """Run the entries' cases, or `most` of each entry's. Returns how many ended which way."""
    counts = collections.Counter()
    for name in names:
        cases = list(DATABASES[name].cases(name))
        if most is not None and len(cases) > most:
            cases = random.Random(f"{seed} {name}").sample(cases, most)
        for label, difference in cases:
            try:
                found = difference()
            except RaisesPlainly:
                counts["raise plainly"] += 1
                continue
            counts["different" if found else "exact"] += 1
            if found:
                on_difference(f"{label}: {found}")
    return counts
