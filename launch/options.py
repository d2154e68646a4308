"""The command line of train.py."""

import argparse
from pathlib import Path

import torch

from models import MODELS
from paraminit import Config, ConfigError

# Each choice of --engine with the recipe's engine, and each flag with the recipe's key.
ENGINES = dict.fromkeys(("fsdp2", "hsdp", "fsdp2-tp"), "fsdp2")
ENGINES |= {name: name for name in ("fsdp1", "ddp", "deepspeed")}
DEGREES = {"replicas": "replicas", "tp": "tensor_parallel"}
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ZERO3 = Path(__file__).parent / "zero" / "stage3.json"


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    options.has_config = options.recipe is not None
    (_follow_recipe if options.has_config else _make_recipe)(options, parser)
    if options.weights:
        options.recipe = options.recipe.replace(materialize={"weights": options.weights})
    options.weights = list(options.recipe.materialize.weights) or None
    options.model = options.model or (options.weights or ["100m"])[0]
    _choose_loading(options)
    if options.engine == "deepspeed":
        from zero_trainer import load_zero_config

        options.deepspeed = load_zero_config(options.deepspeed, options)
        options.recipe = options.recipe.replace(sharding={"deepspeed": options.deepspeed})
    for folder in (options.checkpoints, options.export):
        if folder and folder.is_file():
            parser.error(f"{folder} is a file, not a folder")
    return options


def in_terms_of_flags(message: str, options: argparse.Namespace) -> str:
    """A complaint about a key of the recipe that the flags stand for."""
    for flag, key in {} if options.has_config else DEGREES.items():
        message = message.replace(f"sharding.{key}:", f"--{flag}")
    return message


def _make_recipe(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Without --config, the flags stand for a recipe."""
    options.engine = options.engine or ("deepspeed" if options.deepspeed else "fsdp2")
    sharding: dict[str, object] = {"engine": ENGINES[options.engine]}
    for flag, engine in [("deepspeed", "deepspeed"), ("replicas", "hsdp"), ("tp", "fsdp2-tp")]:
        if getattr(options, flag) and options.engine != engine:
            parser.error(f"--{flag} goes with --engine {engine}, not {options.engine}")
        if flag in DEGREES and options.engine == engine:
            sharding[DEGREES[flag]] = getattr(options, flag) or 2
    if options.engine == "deepspeed":
        sharding["deepspeed"] = options.deepspeed = options.deepspeed or ZERO3
    elif options.bf16 and options.engine != "ddp":
        sharding |= {"param_dtype": "bf16", "reduce_dtype": "fp32"}
    options.recipe = Config.load({"sharding": sharding})


def _choose_loading(options: argparse.Namespace) -> None:
    """A whole transformers model is for from_pretrained. Other weights are for materialize."""
    folder = Path(options.model)
    is_whole = not folder.exists() or any(any(folder.glob(f"{name}*")) for name in MODEL_FILES)
    mapped = {"rename", "on_mismatch"} & set(options.recipe.materialize.changed())
    options.pretrained = None
    if options.weights == [options.model] and is_whole and not mapped:
        options.pretrained, options.weights = options.model, None
        options.recipe = options.recipe.replace(materialize={"weights": None})


def _follow_recipe(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Set the flags that the rest of the script reads to what the config says."""
    sharding = options.recipe.sharding
    # A DeepSpeed config may leave bf16 to the command line, as it does without --config.
    for flag in ("engine", "replicas", "tp", "deepspeed", *["bf16"] * (not sharding.deepspeed)):
        if getattr(options, flag):
            parser.error(f"--{flag} cannot go with --config, whose sharding section decides it")
    if sharding.engine == "none":
        parser.error("train.py needs an engine: set sharding.engine to ddp in place of none")
    if sharding.param_dtype == torch.float16:
        parser.error("train.py does not scale the loss: set sharding.param_dtype to bf16")
    options.engine, options.deepspeed = sharding.engine, sharding.deepspeed
    options.bf16 |= sharding.param_dtype == torch.bfloat16


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="train.py",
        description="Build a causal language model lazily, shard it, and train it on text.",
    )
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        help=f"{', '.join(MODELS)}, or a transformers config, folder or Hub id (default: 100m)",
    )
    add("--weights", nargs="+", help="pretrained weights; the first is also the default --model")
    add("--lora", type=_positive, metavar="RANK", help="freeze the model, and train LoRA adapters")
    add("--seed", type=int, default=0)
    add(
        "--no-compare",
        dest="compare",
        action="store_false",
        help="do not compare the weights with a plain build on rank 0",
    )

    add = parser.add_argument_group("engine").add_argument
    add("--config", dest="recipe", type=_recipe, metavar="FILE", help="a recipe for prepare()")
    add("--engine", choices=list(ENGINES), help="default: fsdp2")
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


def _recipe(text: str) -> Config:
    try:
        return Config.load(_file(text))
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text)
