"""`paraminit run`: run a script as Python would, after `paraminit.enable()`."""

import argparse
import os
import runpy
import sys
from typing import Any


def add_to(commands: Any) -> None:
    """Add the `run` subcommand to argparse's subparsers."""
    what = "run a training script as if it began with paraminit.enable()"
    usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser = commands.add_parser("run", help=what, description=what, usage=usage)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "--local_rank", "--local-rank", default=argparse.SUPPRESS, help=argparse.SUPPRESS
    )
    # `argparse.PARSER` takes one word and all that follows it, options included.
    parser.add_argument(
        "program", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Run the script. Its output, exceptions and exit status pass through unchanged."""
    program, *arguments = options.program
    if not (options.is_module or os.path.exists(program)):
        print(f"paraminit: error: There is no script at {program!r}.", file=sys.stderr)
        return 2
    from paraminit.integrations.trainers.handover import tell_if_idle
    from paraminit.integrations.trainers.switch import enable
    from paraminit.integrations.trainers.wrappers import EnableState

    EnableState.command = ("-m", "paraminit", "run")
    enable()
    rank = [] if options.local_rank is None else [f"--local_rank={options.local_rank}"]
    sys.argv = [program, *rank, *arguments]
    if options.is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")
    tell_if_idle()
    return 0
