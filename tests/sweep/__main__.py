"""`python -m tests.sweep [PATTERN [built] [loaded]]`: every architecture whose name matches."""

import collections
import functools
import gc
import os
import re
import sys
import warnings

os.environ["HF_HUB_OFFLINE"] = "1"  # a default config that needs a download is a skip

import diffusers
import transformers

from tests.sweep.check import check, check_pretrained
from tests.sweep.zoo import all_names, builder

CHECKS = {"built": check, "loaded": check_pretrained}


def outcome_of(check, build, rank):
    try:
        report = check(build(), rank)
    except Exception as error:
        return ("skipped", str(error)) if type(error) is LookupError else ("FAILED", repr(error))
    slow = [entry for entry in report.slow if entry.kind == "parameter"]
    remark = f"{len(slow)} slow, such as {slow[0].name}: {slow[0].slow_path}" if slow else ""
    return "exact", remark


def main(pattern="", *ways):
    warnings.simplefilter("ignore")
    for library in (transformers, diffusers):
        library.logging.set_verbosity(library.logging.CRITICAL)
        library.logging.disable_progress_bar()
    counts = collections.Counter()
    for index, name in enumerate(name for name in all_names() if re.search(pattern, name)):
        build = functools.cache(functools.partial(builder, name))
        for way in ways or CHECKS:
            outcome, remark = outcome_of(CHECKS[way], build, rank=index % 3)
            counts[name.partition(".")[0], way, outcome] += 1
            print(f"{outcome:8}{way:7}{name:70}{remark[:300]}".rstrip(), flush=True)
            gc.collect(1)
    for (library, way, outcome), count in sorted(counts.items()):
        print(f"{library}, {way}: {count} {outcome}")
    return any(outcome == "FAILED" for *_, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
