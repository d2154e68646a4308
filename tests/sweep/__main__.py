"""`python -m tests.sweep [PATTERN]`: every architecture, or those whose name matches."""

import collections
import gc
import os
import re
import sys
import warnings

os.environ["HF_HUB_OFFLINE"] = "1"  # a default config that needs a download is a skip

import diffusers
import transformers

from tests.sweep.check import check
from tests.sweep.zoo import all_names, builder


def main(pattern=""):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    counts = collections.Counter()
    for index, name in enumerate(name for name in all_names() if re.search(pattern, name)):
        try:
            report = check(builder(name), rank=index % 3)
            slow = [entry for entry in report.slow if entry.kind == "parameter"]
            outcome = "exact"
            remark = (
                f"{len(slow)} slow, such as {slow[0].name}: {slow[0].slow_path}" if slow else ""
            )
        except Exception as error:
            is_skip = type(error) is LookupError
            outcome, remark = ("skipped", str(error)) if is_skip else ("FAILED", repr(error))
        counts[name.partition(".")[0], outcome] += 1
        print(f"{outcome:8}{name:70}{remark[:300]}".rstrip(), flush=True)
        gc.collect(1)
    for (library, outcome), count in sorted(counts.items()):
        print(f"{library}: {count} {outcome}")
    return any(outcome == "FAILED" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
