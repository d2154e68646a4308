"""Every engine and layout gives the folder of one process."""

import functools
import random
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import paraminit
from paraminit.saving import streaming, transport
from tests.engines import jobs
from tests.gpu import run_on_gpus
from tests.ranks import run_ranks
from tests.saving.common import assert_same_folder, mixtral
from tests.zero import quick_deepspeed, start_engine, zero_config

ENGINES = {
    "fsdp2": {"engine": "fsdp2", "param_dtype": "bf16"},
    "fsdp1": {"engine": "fsdp1"},
    "ddp": {"engine": "ddp"},
    "zero2": {"deepspeed": zero_config(2)},
    "zero3": {"deepspeed": zero_config(3, stage3_param_persistence_threshold=0)},
}
ON_CPUS_AND_GPUS = pytest.mark.parametrize(
    "run",
    [
        run_ranks,
        pytest.param(functools.partial(run_on_gpus, backend="nccl"), marks=pytest.mark.slow),
    ],
    ids=["cpus", "gpus"],
)


def prepared(model, engine, **sections):
    quick_deepspeed()
    sharding = ENGINES[engine]
    model = paraminit.prepare(model, {"sharding": sharding, **sections})
    return start_engine(model, sharding["deepspeed"]) if "deepspeed" in sharding else model


def train_and_save(root):
    prints = {}
    for engine in ENGINES:
        model = prepared(jobs.lazy(), engine, checkpointing=True)
        jobs.train_on_all_ranks(model)
        paraminit.save(model, root / engine, max_shard_size="20KB")
        prints[engine] = paraminit.fingerprint(model)
    return prints


def load_under_the_next_engine(root):
    prints = {}
    for engine, other in zip(ENGINES, [*list(ENGINES)[1:], "fsdp2"], strict=True):
        with paraminit.InitContext(lazy=True):
            model = transformers.LlamaForCausalLM.from_pretrained(root / engine)
        prints[engine] = paraminit.fingerprint(prepared(model, other))
    return prints


def test_what_each_engine_trains_on_three_ranks_another_loads_on_two(tmp_path):
    saved = run_ranks(3, train_and_save, tmp_path)[0]
    assert paraminit.fingerprint(jobs.plain()) not in saved.values()
    assert run_ranks(2, load_under_the_next_engine, tmp_path) == [saved, saved]


def lora():
    return peft.get_peft_model(jobs.llama(), peft.LoraConfig(target_modules="all-linear"))


def stored(model, storage):
    model.requires_grad_(False).model.norm.requires_grad_(True)
    paraminit.apply_layerwise_upcasting(model, storage, torch.float32)
    return model


def untied():
    return jobs.llama(tied=False)


class Irregular(nn.Linear):
    def __init__(self):
        super().__init__(9, 2)
        self.scalar, self.transposed = map(nn.Parameter, (torch.rand(()), torch.rand(4, 7).t()))


PLAIN = {
    "experts": lambda: jobs.plain(mixtral),
    "lora": lambda: jobs.plain(lora),
    "fp8": lambda: stored(jobs.plain(untied), torch.float8_e4m3fn),
    "fp16": lambda: stored(jobs.plain(untied), torch.float16),
}


def save_on_uneven_shards(root):
    for engine in ("fsdp2", "zero3"):
        models = {
            "experts": jobs.lazy(mixtral),
            "lora": jobs.lazy(lora),
            "fp8": stored(jobs.lazy(untied), torch.float8_e4m3fn),
            "fp16": stored(jobs.lazy(untied), torch.float16),
        }
        for name, model in models.items():
            paraminit.save(prepared(model, engine), root / f"{name}-{engine}")
    paraminit.save(paraminit.shard(jobs.lazy(mixtral)), root / "experts-lazy")
    paraminit.save(prepared(jobs.lazy(Irregular), "fsdp2"), root / "irregular")


def test_experts_adapters_and_stored_weights_on_uneven_shards(tmp_path):
    run_ranks(3, save_on_uneven_shards, tmp_path)
    for name, build in PLAIN.items():
        build().save_pretrained(tmp_path / name)
        folders = list(tmp_path.glob(f"{name}-*"))
        assert len(folders) >= 2
        for folder in folders:
            assert_same_folder(folder, tmp_path / name)
    saved = load_file(tmp_path / "irregular" / "model.safetensors")
    torch.testing.assert_close(saved, dict(jobs.plain(Irregular).state_dict()), rtol=0, atol=0)


def save_from_two_dimensions(root):
    mesh, rank = jobs.mesh_of(outer=2, inner=2), dist.get_rank()
    split = jobs.tensor_parallel(jobs.lazy(untied), mesh["inner"])
    stage = jobs.lazy(untied)
    if rank < 2:
        stage.model.layers[1] = stage.model.norm = stage.lm_head = nn.Identity()
    else:
        stage.model.layers[0] = stage.model.embed_tokens = nn.Identity()
    by_column = {"shard_placement_fn": lambda p: Shard(p.dim() - 1)}
    models = {
        "tensor": paraminit.shard(split, mesh=mesh["outer"]),
        "replicas": paraminit.shard(jobs.lazy(untied), mesh=mesh),
        "stages": paraminit.shard(stage, mesh=mesh["inner"], **by_column),
    }
    for name, model in models.items():
        paraminit.materialize(model)
        assert next(model.parameters()).is_cuda == (dist.get_backend() == "nccl")
        with mock.patch.object(streaming, "CHUNK_BYTES", 2048):
            paraminit.save(model, root / name, max_shard_size="10KB")


@ON_CPUS_AND_GPUS
def test_tensor_parallelism_replicas_and_stages(run, tmp_path):
    run(4, save_from_two_dimensions, tmp_path)
    jobs.plain(untied).save_pretrained(tmp_path / "plain", max_shard_size="10KB")
    for name in ("tensor", "replicas", "stages"):
        assert_same_folder(tmp_path / name, tmp_path / "plain")


def with_a_new_head():
    model = jobs.llama()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach() + 1)
    return model


def save_stages_of_a_tied_model(root):
    mesh = jobs.mesh_of(outer=2, inner=2)
    for name, build in {"tied": jobs.llama, "apart": with_a_new_head}.items():
        stage = jobs.lazy(build)
        if dist.get_rank() < 2:
            stage.model.layers[1] = stage.model.norm = stage.lm_head = nn.Identity()
        else:
            stage.model.layers[0] = stage.model.embed_tokens = nn.Identity()
        dimension = mesh["outer"].get_local_rank()
        place = lambda p, dimension=dimension: Shard(min(dimension, p.dim() - 1))  # noqa: E731
        paraminit.shard(stage, mesh=mesh["inner"], shard_placement_fn=place)
        paraminit.save(stage, root / f"{name}-lazy", max_shard_size="10KB")
        paraminit.materialize(stage)
        paraminit.save(stage, root / f"{name}-filled", max_shard_size="10KB")


@ON_CPUS_AND_GPUS
def test_a_tie_across_stages_is_stored_once_unless_the_copies_differ(run, tmp_path):
    run(4, save_stages_of_a_tied_model, tmp_path)
    for name, build in {"tied": jobs.llama, "apart": with_a_new_head}.items():
        jobs.plain(build).save_pretrained(tmp_path / name, max_shard_size="10KB")
        assert_same_folder(tmp_path / f"{name}-lazy", tmp_path / name)
        assert_same_folder(tmp_path / f"{name}-filled", tmp_path / name)
    assert "lm_head" not in (tmp_path / "tied" / "model.safetensors.index.json").read_text()


DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool)


def save_random_layouts(root, seeds):
    """Each tensor has a random shape, dtype and placement. Files and chunks end anywhere."""
    mesh = jobs.mesh_of(outer=2, inner=2)
    for seed in seeds:
        draw, model, expected = random.Random(seed), nn.ParameterDict(), {}
        torch.manual_seed(seed)
        for name in map(str, range(draw.randint(1, 6))):
            shape = [draw.randint(1, 9) for _ in range(draw.randint(1, 3))]
            tensor = expected[name] = (torch.rand(shape) * 99).to(draw.choice(DTYPES))
            choices = [Replicate(), *map(Shard, range(len(shape)))]
            if draw.random() < 0.8:
                placements = draw.choices(choices, k=2)
                tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
            model[name] = nn.Parameter(tensor, requires_grad=False)
        # The transport of NCCL works on the host too.
        summed = functools.partial(transport._Summed, device=torch.device("cpu"))
        carrier = summed if seed % 2 else transport._Direct
        with (
            mock.patch.object(streaming, "CHUNK_BYTES", draw.choice([112, 256, 4096])),
            mock.patch.object(transport, "_Direct", carrier),
        ):
            paraminit.save(model, root, max_shard_size=draw.choice([1, 500, 10**6]))
        saved = {k: v for path in root.glob("*.safetensors") for k, v in load_file(path).items()}
        torch.testing.assert_close(saved, expected, rtol=0, atol=0, msg=f"seed {seed}")
        dist.barrier()


def test_any_layout_gives_the_whole_tensors(tmp_path):
    run_ranks(4, save_random_layouts, tmp_path, range(16))


def save_a_prefix(folder):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = paraminit.shard(peft.get_peft_model(jobs.plain(), config))
    with pytest.raises(ValueError, match=r"prompt_encoder.*computed from the whole tensor"):
        paraminit.save(model, folder)


def test_a_tensor_that_needs_whole_weights_is_refused_by_name(tmp_path):
    run_ranks(2, save_a_prefix, tmp_path / "out")
