"""Run the device tests and the GPU benchmarks, and write results.json, results.md and tests.log.

It needs no install and no network. A step that fails is recorded, and the rest go on. The files
are rewritten after each step, and the command ends in time by leaving the last steps out.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FOLDER")
    add("--only", choices=["tests", "benchmarks"])
    add("--minutes", type=float, default=7, help="no step starts or runs later (default 7)")
    add("--gpus", type=int, help="for the benchmarks: 1, 2, 4 or 8 (default: all there are)")
    add("--layers", type=int, help="of Llama-8B's 32 (default: all, given 20 GiB for the file)")
    options = parser.parse_args()
    # The Hub is never needed, and waiting for it on a machine with no network takes minutes.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the checkpoint is removed
    from tests.gpu.survey import Survey, Unsuitable  # slow, so not for --help

    try:
        survey = Survey(options.output, began + 60 * options.minutes, options.gpus, options.layers)
    except (Unsuitable, OSError) as error:
        parser.error(str(error))
    survey.run(tests=options.only != "benchmarks", benchmarks=options.only != "tests")
    print(f"\n{(options.output / 'results.md').read_text(encoding='utf-8')}")
    print(f"Wrote {options.output} in {time.monotonic() - began:.0f} s.")
    return 1 if survey.results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
