"""The `paraminit` command. Nothing here imports torch until a command runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if the command's answer is no, or 2 if it could not answer."""
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except Exception as error:
        print(f"paraminit: {type(error).__name__}: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("paraminit", description="Exact deferred init for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    verify = commands.add_parser("verify", help="check that a lazy build equals a plain one")
    verify.add_argument("model", metavar="package.module:function", help="returns the model")
    verify.add_argument("--seed", type=int, default=0)
    verify.add_argument("--report", action="store_true", help="also show each tensor's source")
    verify.set_defaults(run=_verify)
    return parser


def load_function(spec: str) -> Callable[..., Any]:
    module, colon, path = spec.partition(":")
    if not (module and colon and path):
        raise ValueError(f"{spec!r} is not of the form package.module:function.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `python -m` does
    found: Any = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found


def _verify(options: argparse.Namespace) -> int:
    build = load_function(options.model)
    from paraminit import verify

    outcome = verify(build, seed=options.seed)
    if options.report:
        print(outcome.report)
    print(outcome)
    return not outcome.ok
