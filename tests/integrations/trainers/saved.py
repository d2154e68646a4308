"""Scripts that save, and the comparison of what they write with and without the line."""

import contextlib
import json
import zipfile
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from transformers import AutoTokenizer, Trainer, set_seed

from paraminit.saving import serving, streaming
from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import TOKENS, be_script, rank
from tests.integrations.trainers.scripts import ROWS, accelerator_for, arguments_for, causal_lm
from tests.zero import quick_deepspeed

GATHER_FLAG = "stage3_gather_16bit_weights_on_model_save"


def with_adapter(folder, dtype, whole=("lm_head",)):
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj"], modules_to_save=list(whole), init_lora_weights=False
    )
    return peft.get_peft_model(causal_lm(folder, dtype), config)


def trainer_for(watch, folder, output, engine, load=causal_lm, kind=Trainer, flag=True, **options):
    bf16 = options.pop("bf16", False)
    options = {"max_steps": 2, "weight_decay": 0.1} | options
    if engine == "zero3":
        quick_deepspeed()
        zero = {"stage": 3, GATHER_FLAG: flag, "reduce_bucket_size": 100_000}
        config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}}
        engine, options["deepspeed"] = "", config | {"train_micro_batch_size_per_gpu": "auto"}
    arguments = arguments_for(watch, output, engine, torch.float32, bf16=bf16, **options)
    set_seed(0)
    words = AutoTokenizer.from_pretrained(folder)
    return kind(load(folder, torch.float32), arguments, train_dataset=ROWS, processing_class=words)


def with_trainer(watch, output, folder, engine, **options):
    trainer = trainer_for(watch, folder, output, engine, **options)
    trainer.train()
    trainer.save_model(f"{output}/final")


def prepared(watch, folder, engine, load=causal_lm, flag=True, optimizer=torch.optim.AdamW, **fsdp):
    """An accelerator and its model, after one step."""
    fsdp = {"state_dict_type": "FULL_STATE_DICT"} | fsdp
    accelerator = accelerator_for(watch, engine, torch.float32, **fsdp)
    if engine == "zero3":
        quick_deepspeed()
        accelerator.deepspeed_plugin.deepspeed_config["zero_optimization"][GATHER_FLAG] = flag
    set_seed(0)
    model = load(folder, torch.float32).train()
    model, optimizer = accelerator.prepare(model, optimizer(model.parameters(), lr=1e-2))
    tokens = TOKENS[2 * rank() :][:2].to(accelerator.device)
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    return accelerator, model


def with_accelerate(watch, output, folder, engine, **options):
    accelerator, model = prepared(watch, folder, engine, **options)
    accelerator.save_state(f"{output}/state")
    accelerator.save_model(model, f"{output}/model", max_shard_size="100KB")
    accelerator.save_model(model, f"{output}/pickled", safe_serialization=False)


@contextlib.contextmanager
def counting_what_is_served():
    """For each service on rank 0, the bytes read. No tensor may be fetched whole."""
    sizes, start, read = [], serving.Service.start, serving.Service.read

    def starting(service, describe):
        found = start(service, describe)
        sizes.extend([0] if found else [])
        return found

    def reading(service, number, region, out):
        sizes[-1] += out.nbytes
        assert out.nbytes <= streaming.CHUNK_BYTES
        read(service, number, region, out)

    with (
        mock.patch.multiple(serving.Service, start=starting, read=reading),
        mock.patch.object(streaming, "CHUNK_BYTES", 16 << 10),
    ):
        yield sizes


def _twice(script, root, *args, **kwargs):
    """Both runs write to one path, which `training_args.bin` holds."""
    for name, is_enabled in (("plain", False), ("ours", True)):
        with counting_what_is_served() as sizes:
            outcome = be_script(script, is_enabled, root / "output", *args, **kwargs)
        AcceleratorState._reset_state(reset_partial_state=True)
        dist.barrier()
        if rank() == 0:
            (root / "output").rename(root / name)
        dist.barrier()
    return sizes, outcome.warnings


def run_twice(script, root, *args, ranks=2, backend="nccl", **kwargs):
    """Returns the bytes that rank 0 read in each streamed save, and its warnings."""
    return run_on_gpus(ranks, _twice, script, root, *args, backend=backend, timeout=120, **kwargs)[
        0
    ]


def names_in(root):
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}


def assert_same_files(ours, plain, more=()):
    assert names_in(ours) == names_in(plain) | set(more) != set()
    for name in names_in(plain):
        own, theirs = ours / name, plain / name
        if Path(name).stem.startswith(("pytorch_model", "optimizer")) and name.endswith(".bin"):
            assert zipfile.ZipFile(own).testzip() is None
            expected = torch.load(theirs, "cpu")
            assert_same_value(torch.load(own), expected, name)
            assert_same_value(torch.load(own, mmap=True), expected, name)
        elif name.endswith((".safetensors", "index.json", "/config.json", "tokenizer.json")):
            assert own.read_bytes() == theirs.read_bytes(), name
        elif name.endswith("adapter_config.json"):
            assert json.loads(own.read_text()) == json.loads(theirs.read_text())


def assert_same_value(own, theirs, where):
    assert type(own) is type(theirs), where
    if isinstance(theirs, dict):
        assert list(own) == list(theirs), where
        assert getattr(own, "_metadata", None) == getattr(theirs, "_metadata", None), where
        for key in theirs:
            assert_same_value(own[key], theirs[key], f"{where} {key}")
    elif isinstance(theirs, torch.Tensor):
        assert own.dtype == theirs.dtype and torch.equal(own, theirs), where
    else:
        assert own == theirs, where
