"""Parse the command line, and run a subcommand. Nothing imports torch until a subcommand runs."""

import argparse
import contextlib
import importlib
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from paraminit.base.sizes import parse_size
from paraminit.cli import run

_FUNCTION = "package.module:function"
Answer = tuple[str, bool]
"""The text that a subcommand prints, and whether its answer is yes, as in "the model fits"."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Return 0, or 1 if its answer is no, or 2 if it could not answer."""
    try:
        options = _parser().parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    if options.run is run.run:
        return run.run(options)
    try:
        # What a model's code prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            text, is_yes = options.run(options)
    except KeyboardInterrupt:
        return 130
    except (Exception, SystemExit) as error:
        if options.traceback:
            traceback.print_exc()
        print(f"paraminit: error: {_in_one_line(error)}", file=sys.stderr)
        return 2
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return int(not is_yes)


def _in_one_line(error: BaseException) -> str:
    """Return the error's text on one line, after its class unless the text is clear alone."""
    text = " ".join(str(error).split())
    speaks_for_itself = isinstance(error, ValueError | OSError | ImportError)
    return text if text and speaks_for_itself else f"{type(error).__name__}: {text}".rstrip(": ")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"paraminit: warning: {message}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"paraminit: error: {message.rstrip('.')}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "paraminit", description="Exact deferred init for PyTorch.", allow_abbrev=False
    )
    # The `deepspeed` launcher puts this option before all others, and means it for the script.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run.add_to(commands)

    def command(name: str, answer: Callable[[argparse.Namespace], Answer], what: str) -> Any:
        """Add a subcommand, and return the function that adds its arguments."""
        added = commands.add_parser(name, help=what, description=what, allow_abbrev=False)
        added.add_argument("--traceback", action="store_true", help="show where an error arose")
        added.set_defaults(run=answer)
        return added.add_argument

    add = command("plan", _plan, "show each rank's memory in a training step, before you launch")
    add("model", metavar="MODEL", help=f"{_FUNCTION}, or a transformers folder or Hub id")
    add("--world-size", type=_count, required=True, metavar="N", help="the number of ranks")
    add("--config", metavar="FILE", help="a recipe, or a DeepSpeed config (default: FSDP2)")
    add("--tp", type=_count, metavar="N", help="the ranks that split each layer")
    add("--ep", type=_count, metavar="N", help="the ranks that share out the experts")
    add("--pp", type=_count, default=1, metavar="N", help="the stages of a pipeline")
    add("--lora", type=_count, metavar="RANK", help="freeze the model, and train LoRA adapters")
    add("--quantize", metavar="KIND", help="4-bit frozen weights: nf4, fp4, nf4-double, fp4-double")
    add("--batch", type=_count, metavar="B", help="the samples in one rank's batch")
    add("--seq", type=_count, metavar="S", help="the tokens in one sample")
    add("--inputs", metavar=_FUNCTION, help="returns one rank's batch, in place of those two")
    add("--memory", type=_size, metavar="SIZE", help="what one rank has, such as 80GB")
    add("--dtype", help="what the parameters are built in, such as bf16 (default: as constructed)")
    add("--optimizer", default="adamw", help="adamw (default), adamw-fused, sgd-momentum or sgd")
    add("--device", help="what the job runs on, such as cuda (default: what this machine has)")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", metavar="FILE", help="also draw memory against world size")

    add = command("verify", _verify, "check that a lazy build equals a plain one")
    add("model", metavar=_FUNCTION, help="returns the model")
    add("--seed", type=int, default=0)
    add("--report", action="store_true", help="also show each tensor's source")

    add = command("convert", _convert, "write any checkpoint as a folder for from_pretrained")
    add("source", metavar="SOURCE", help="a checkpoint's file or folder, or a Hub id")
    add("folder", metavar="FOLDER")
    add("--model", help=f"whose checkpoint it is: {_FUNCTION}, or a transformers folder or Hub id")
    add("--adapter", help="a PEFT adapter to merge into the weights")
    add("--dtype", help="what floating tensors are cast to, such as bf16 (default: as stored)")
    add(
        "--rename",
        type=_rule,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="change a part of the tensors' names; OLD= removes it, and OLD=None leaves them out",
    )
    add("--trust-remote-code", action="store_true", help="run the code that the config names")

    command("doctor", _doctor, "show versions, devices, the fill kernel, self-checks and patches")
    return parser


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size < 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is {size} bytes. Add a unit, as in 80GB")
    return size


def _rule(text: str) -> tuple[str | re.Pattern[str], str | None]:
    """Parse a `--rename` rule. An OLD that starts with `^` is a regular expression."""
    old, equals, new = text.rpartition("=")
    if not equals or not (old or new):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OLD=NEW")
    try:
        pattern = re.compile(old) if old.startswith("^") else old
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{old!r} is no regular expression: {error}") from None
    return pattern, (None if new == "None" else new)


def load_function(spec: str) -> Callable[..., Any]:
    """Import and return the function that `spec` names, as in `package.module:function`."""
    module, colon, path = spec.partition(":")
    if not (module and colon and path) or module.endswith(".py") or "/" in module:
        raise ValueError(f"{spec!r} is not of the form {_FUNCTION}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `python -m` does
    function: Any = importlib.import_module(module)
    for name in path.split("."):
        function = getattr(function, name)
    if not callable(function):
        raise ValueError(f"{spec} is a {type(function).__name__}, not a function.")
    return function


def _is_function(name: str) -> bool:
    return ":" in name and not os.path.exists(name)


def _builder(name: str) -> Callable[[], Any]:
    """Return the function that builds the model named on the command line."""
    from paraminit.cli import models

    return load_function(name) if _is_function(name) else models.transformers_builder(name)


def _dtype(name: str | None) -> Any:
    import torch

    from paraminit.recipe import values

    read = values.dtype(torch.float32, torch.bfloat16, torch.float16)
    return None if name is None else read(name)


def _plan(options: argparse.Namespace) -> Answer:
    if options.inputs and (options.batch or options.seq):
        raise ValueError("--inputs takes the place of --batch and --seq. Give one or the other.")

    from paraminit.cli import models
    from paraminit.planner.deepspeed_files import recipe_or_deepspeed
    from paraminit.planner.plan import build_lazily, plan
    from paraminit.planner.result import blank_figure
    from paraminit.planner.splits import degrees_of, zero_settings

    config = recipe_or_deepspeed({} if options.config is None else options.config)
    degrees = {"tensor_parallel": options.tp, "expert_parallel": options.ep}
    if sharding := {key: degree for key, degree in degrees.items() if degree}:
        config = config.replace(sharding=sharding)
    dtype = _dtype(options.dtype)
    if options.plot is not None:
        blank_figure(options.plot)  # to fail now, and not after the trace
    build = _builder(options.model)
    if options.lora:
        build = models.with_lora(build, options.lora, degrees_of(config)["expert_parallel"] == 1)
    model = build_lazily(build, dtype)
    inputs = load_function(options.inputs)() if options.inputs else None
    if options.batch or options.seq:
        batch = options.batch or zero_settings(config).micro_batch
        inputs = models.example_batch(model, batch, options.seq)
    result = plan(
        model,
        config,
        world_size=options.world_size,
        example_inputs=inputs,
        memory=options.memory,
        optimizer=options.optimizer,
        device=options.device,
        pipeline_parallel=options.pp,
        quantize=options.quantize or models.published_4_bits(model),
    )
    if options.plot is not None:
        result.plot(options.plot)
    text = json.dumps(result.to_dict(), indent=2) if options.json else str(result)
    return text, result.fits is not False


def _convert(options: argparse.Namespace) -> Answer:
    from paraminit.converting.conversion import ConvertOptions, convert

    if len(rename := dict(options.rename)) < len(options.rename):
        raise ValueError("--rename has two rules for one name.")
    model = options.model
    flags = ConvertOptions(
        model=load_function(model) if model and _is_function(model) else model,
        adapter=options.adapter,
        dtype=_dtype(options.dtype),
        rename=rename,
        trust_remote_code=options.trust_remote_code,
    )
    return str(convert(options.source, options.folder, flags)), True


def _verify(options: argparse.Namespace) -> Answer:
    build = load_function(options.model)
    from paraminit import verify

    outcome = verify(build, seed=options.seed)
    text = f"{outcome.report}\n{outcome}" if options.report else str(outcome)
    return text, outcome.ok


def _doctor(options: argparse.Namespace) -> Answer:
    from paraminit.cli.doctor import diagnose

    diagnosis = diagnose()
    return str(diagnosis), diagnosis.ok
