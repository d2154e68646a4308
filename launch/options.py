"""The command line of train.py."""

import argparse
from pathlib import Path

ENGINES = ("fsdp2", "hsdp", "fsdp2-tp", "fsdp1", "ddp", "deepspeed")
ZERO3 = Path(__file__).parent / "zero" / "stage3.json"


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    options.engine = options.engine or ("deepspeed" if options.deepspeed else "fsdp2")
    options.model = options.model or options.weights or "100m"
    for flag, engine in [("deepspeed", "deepspeed"), ("replicas", "hsdp"), ("tp", "fsdp2-tp")]:
        if getattr(options, flag) and options.engine != engine:
            parser.error(f"--{flag} goes with --engine {engine}, not {options.engine}")
    if options.engine == "deepspeed":
        from zero_trainer import load_zero_config

        options.deepspeed = load_zero_config(options.deepspeed or ZERO3, options)
    for folder in (options.checkpoints, options.export):
        if folder and folder.is_file():
            parser.error(f"{folder} is a file, not a folder")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="train.py",
        description="Build a causal language model lazily, shard it, and train it on text.",
    )
    add = parser.add_argument_group("model").add_argument
    add("--model", help="tiny, 100m (default), 1b, 8b, or a transformers config, folder or Hub id")
    add("--weights", help="pretrained weights; a folder or Hub id is also the default --model")
    add("--seed", type=int, default=0)
    add(
        "--no-compare",
        dest="compare",
        action="store_false",
        help="do not compare the weights with a plain build on rank 0",
    )

    add = parser.add_argument_group("engine").add_argument
    add("--engine", choices=ENGINES, help="default: fsdp2")
    add("--replicas", type=_positive, help="hsdp: copies of the sharded model (default: 2)")
    add("--tp", type=_positive, help="fsdp2-tp: ranks that split each layer (default: 2)")
    add("--deepspeed", type=_file, metavar="CONFIG", help="default: zero/stage3.json")
    add("--bf16", action="store_true", help="compute in bfloat16; the optimizer stays in float32")
    add("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it

    add = parser.add_argument_group("training").add_argument
    add("--text", type=_file, help="default: the language reference that ships with Python")
    add("--tokenizer", help="a folder or Hub id; by default each byte is a token")
    add("--steps", type=int, default=10, help="the step to stop after (default: %(default)s)")
    add("--batch-size", type=_positive, default=8, help="over all ranks (default: %(default)s)")
    add("--length", type=_positive, default=32, help="tokens a sequence (default: %(default)s)")
    add("--lr", type=float, default=2e-4, help="AdamW's learning rate (default: %(default)s)")
    add("--warmup", type=int, default=3, help="steps to reach --lr (default: %(default)s)")
    add("--clip", type=float, default=1.0, help="gradient norm; 0 is off (default: %(default)s)")

    add = parser.add_argument_group("saving").add_argument
    add("--checkpoints", type=Path, metavar="FOLDER", help="save here, and resume from here")
    add("--save-every", type=_positive, default=100, metavar="STEPS", help="default: %(default)s")
    add("--export", type=Path, metavar="FOLDER", help="write safetensors for from_pretrained")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text)
