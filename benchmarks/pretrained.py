"""`from_pretrained` in a block, beside transformers' own sharded loading.

python -m benchmarks.pretrained [plain] [cast] [experts] [dora] [resize] [70B] [--repeats N]

Files are bfloat16 and in the page cache. The clock runs from the call of `from_pretrained` until
every page of the FSDP2 shards has been written once, since transformers leaves them mapped.
"""

import argparse
import functools
import json
import mmap
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import paraminit
from benchmarks.harness import Run, best, table
from benchmarks.models import Build, llama
from benchmarks.weights import Work, in_new_process, save
from paraminit.ranks.dtensor import local

RANKS = 2
START = "forkserver"  # which saves each run the imports
Step = Callable[[nn.Module], nn.Module]


def with_dora(model: nn.Module) -> nn.Module:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(use_dora=True, target_modules="all-linear"))


def resized(model: nn.Module) -> nn.Module:
    model.resize_token_embeddings(model.config.vocab_size + 8)
    return model


def small_mixtral() -> Build:
    """1.24B parameters too, in eight experts a layer, which are stored one by one."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2880, "num_hidden_layers": 16}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=16)
    return functools.partial(transformers.MixtralForCausalLM, config)


class Case(NamedTuple):
    build: Build
    dtype: torch.dtype = torch.bfloat16
    step: Step | None = None


CASES = {
    "plain": Case(llama("1.24B")),
    "cast": Case(llama("1.24B"), torch.float32),
    "experts": Case(small_mixtral()),
    "dora": Case(llama("1.24B"), step=with_dora),
    "resize": Case(llama("1.24B"), step=resized),
}


def ours(folder: Path, dtype: torch.dtype, step: Step | None) -> nn.Module:
    with paraminit.InitContext(lazy=True):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        model = step(model) if step else model
    paraminit.materialize(paraminit.shard(model), threads=1)
    return model


def theirs(folder: Path, dtype: torch.dtype, step: Step | None) -> nn.Module:
    """A step needs whole tensors, so with one, each rank loads all and shards afterwards."""
    if step:
        return paraminit.shard(step(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)))
    config = transformers.distributed.DistributedConfig(fsdp_size=RANKS)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, distributed_config=config)


def loading(load: Callable[..., nn.Module], folder: Path, small: Path, *options: object) -> Work:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    load(small, *options)  # for the imports
    return lambda: _written(load(folder, *options))


@torch.no_grad()
def _written(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        local(parameter).view(-1).view(torch.uint8)[:: mmap.PAGESIZE].mul_(1)
    return model


def compare(case: Case, root: Path, repeats: int) -> tuple[Run, Run]:
    folder = root / case.build.func.__name__  # type: ignore[attr-defined]
    small = folder / "small"
    if not folder.exists():
        in_new_process(save, case.build, folder)
        shrunk(case.build)().save_pretrained(small)
    options = folder, small, case.dtype, case.step
    own, peer = (
        best(repeats, loading, load, *options, ranks=RANKS, start=START) for load in (ours, theirs)
    )
    assert own.digest == peer.digest, "the two loaded different values"
    return own, peer


def shrunk(build: Build) -> Build:
    cls, config = build.func, build.args[0]  # type: ignore[attr-defined]
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    return functools.partial(
        cls, type(config)(**sizes, num_attention_heads=8, num_key_value_heads=8)
    )


def opening(build: Build, folder: Path | None, small: Path) -> Work:
    """One rank's whole start-up, from `folder` or else from the config."""

    def work(build: Build = build, folder: Path | None = folder) -> nn.Module:
        with paraminit.InitContext(lazy=True, dtype=torch.bfloat16):
            model = AutoModelForCausalLM.from_pretrained(folder) if folder else build()
        paraminit.materialize(paraminit.shard(model), threads=1)
        return model

    transformers.logging.disable_progress_bar()
    work(shrunk(build), folder and small)
    return work


def save_without_values(build: Build, folder: Path) -> None:
    """A checkpoint whose shards of 5 GB are holes in sparse files."""
    with torch.device("meta"):
        model = build().bfloat16()
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    headers: list[dict[str, dict[str, object]]] = [{}]
    sizes = [0]
    for key, tensor in model.state_dict().items():
        if sizes[-1] + tensor.nbytes > 5e9:
            headers, sizes = [*headers, {}], [*sizes, 0]
        span = [sizes[-1], sizes[-1] + tensor.nbytes]
        headers[-1][key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": span}
        sizes[-1] = span[1]
    homes = {}
    for number, (header, size) in enumerate(zip(headers, sizes, strict=True)):
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / f"model-{number}.safetensors", "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + size)
        homes.update(dict.fromkeys(header, f"model-{number}.safetensors"))
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def one_of_512(repeats: int) -> str:
    build = llama("70B")
    with tempfile.TemporaryDirectory() as name:
        folder, small = Path(name, "model"), Path(name, "small")
        save_without_values(build, folder)
        shrunk(build)().save_pretrained(small)
        loaded, built = (
            best(repeats, opening, build, source, small, playing=512, start=START)
            for source in (folder, None)
        )
    rows = [
        [name, f"{run.seconds:.2f}", f"{run.seconds / built.seconds:.2f}×", f"{run.peak:,.0f}"]
        for name, run in (("from its config", built), ("`from_pretrained`", loaded))
    ]
    return table([f"70B, a shard of {built.shard:.0f} MiB", "Seconds", "Ratio", "Peak MiB"], rows)


def preload() -> None:
    """Have the server that starts each run do the imports."""
    multiprocessing.set_forkserver_preload(
        [
            "benchmarks.weights",
            "transformers.models.llama.modeling_llama",
            "torch.distributed.fsdp",
            "torch._dynamo",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "70B"])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    preload()
    header = ["Case", "Shard MiB", "paraminit, s", "transformers, s", "Ratio", "Peak MiB", "Theirs"]
    print(table(header, []))
    with tempfile.TemporaryDirectory() as root:
        for name in (name for name in options.cases if name != "70B"):
            own, peer = compare(CASES[name], Path(root), options.repeats)
            times = f"{own.seconds:.2f} | {peer.seconds:.2f} | {peer.seconds / own.seconds:.1f}×"
            peaks = f"{own.peak:,.0f} | {peer.peak:,.0f}"
            print(f"| {name} | {own.shard:,.0f} | {times} | {peaks} |", flush=True)
    if "70B" in options.cases:
        print(f"\n{one_of_512(options.repeats)}")


if __name__ == "__main__":
    main()
