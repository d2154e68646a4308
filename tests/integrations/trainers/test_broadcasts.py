"""Where an engine would broadcast, each rank ends up with what that broadcast would leave it."""

import contextlib
import copy
import os
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import paraminit
from paraminit.fill.broadcast import Broadcast
from tests.gpu import own_gpu, run_on_gpus
from tests.integrations.trainers.common import Watch, rank, save_llama
from tests.integrations.trainers.scripts import accelerator_for, causal_lm
from tests.zero import start_engine, zero_config

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def own_seed(model):
    torch.manual_seed(42 + rank())
    model.lm_head.weight.data.normal_(std=0.02).mul_(3)
    model.model.embed_tokens.weight.data[-3:].uniform_()


def written_on_one_rank(model):
    if rank() == 0:
        model.lm_head.weight.data[:5] = 1
    else:
        model.model.norm.weight.data.fill_(2)


def own_buffers(model):
    model.register_buffer("kept", torch.arange(4.0) + rank())
    model.register_buffer("loose", torch.arange(4.0) + rank(), persistent=False)


def buffer_from_a_parameter(model):
    model.register_buffer("twice", 2 * model.lm_head.weight.data[0], persistent=False)


def own_layer(model):
    torch.manual_seed(rank())
    model.extra = nn.Linear(3, 5)


def orthogonal(model):
    torch.manual_seed(rank())
    nn.init.orthogonal_(model.model.layers[1].self_attn.o_proj.weight)
    nn.init.trunc_normal_(model.model.layers[0].mlp.up_proj.weight, std=1, a=-0.5, b=0.5)


def read_on_one_rank(model):
    if rank() == 1:
        model.model.layers[1].mlp.down_proj.weight.detach().numpy()[0] = 7


EDITS = [own_seed, written_on_one_rank, own_buffers, buffer_from_a_parameter, own_layer]
EDITS += [orthogonal, read_on_one_rank]


def ddp(model, **options):
    return DistributedDataParallel(model.to(own_gpu()), **options).module


def ddp_with_a_local_head(model):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [HEAD])
    return ddp(model)


def fsdp1(model, **options):
    options |= {"device_id": own_gpu(), "sync_module_states": True, "use_orig_params": True}
    return FullyShardedDataParallel(model, **options)


def fsdp2(model):
    accelerator = accelerator_for(None, "fsdp2-efficient", torch.float32)
    del os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"]  # so that every rank has values to edit
    return accelerator.prepare(model)


def sharded_by_the_script(model):
    vars(model.lm_head.weight)["ds_optim_param"] = True  # as OptimizedLinear marks its shard
    return start_engine(model, zero_config(2)).module


ENGINES = {
    "ddp": ddp,
    "ddp without buffers": lambda model: ddp(model, broadcast_buffers=False),
    "ddp with a local head": ddp_with_a_local_head,
    "fsdp1": fsdp1,
    "fsdp1 with a local head": lambda model: fsdp1(model, ignored_modules=[model.lm_head]),
    "zero2": lambda model: start_engine(model, zero_config(2, "bf16")).module,
    "zero2 with a local head": sharded_by_the_script,
    "zero3": lambda model: start_engine(model, zero_config(3, "bf16")).module,
    "fsdp2": fsdp2,
}


def outcome(folder, edits, engine):
    """This rank's part of the model, and a copy that was taken before the engine."""
    model = causal_lm(folder, torch.float32)
    for edit in edits:
        edit(model)
    twin, watch = copy.deepcopy(model), Watch()
    watch.done(wrapped := ENGINES[engine](model))
    buffers = {name: buffer.cpu() for name, buffer in wrapped.named_buffers()}
    return watch.weights, buffers, {name: p.detach() + 0 for name, p in twin.named_parameters()}


def compare(folders, edits, engine):
    plain = outcome(folders[rank()], edits, engine)
    with paraminit.enable():
        ours = outcome(folders[rank()], edits, engine)
    what = f"{engine} after {[edit.__name__ for edit in edits]}"
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")


def every_engine(folders, rounds):
    for engine in ENGINES:
        compare(folders, EDITS, engine)
        for seed in range(rounds):
            draw = random.Random(f"{engine} {seed}")
            same_or_not = folders[: draw.randint(1, 2)] * 2
            compare(same_or_not, draw.sample(EDITS, draw.randint(0, 3)), engine)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Each rank's own copy. The second has a hole that no sample of a tensor shows."""
    folders = [save_llama(tmp_path_factory.mktemp("node")) for _ in range(2)]
    state = load_file(path := f"{folders[1]}/model.safetensors")
    state = {name: tensor.clone() for name, tensor in state.items()}
    state[EMBEDDING][20:30] = 0
    save_file(state, path, {"format": "pt"})
    return folders


@pytest.mark.parametrize("rounds", [0, pytest.param(6, marks=pytest.mark.slow)])
def test_each_rank_gets_what_the_engines_broadcast_would_leave(copies, rounds):
    run_on_gpus(2, every_engine, copies, rounds, backend="nccl")


def sent_after(folders, edit):
    sent, compare = [], Broadcast.__init__

    def noting(self, *args, **kwargs):
        compare(self, *args, **kwargs)
        sent.extend(each.name for each in self.unproved if "inv_freq" not in each.name)

    with pytest.MonkeyPatch.context() as patch, paraminit.enable():
        patch.setattr(Broadcast, "__init__", noting)
        edit(model := causal_lm(folders[rank()], torch.float32))
        fsdp1(model)
    return sent


def what_is_sent(folders):
    assert not (sent := sent_after(folders[:1] * 2, own_seed)), sent
    assert sent_after(folders[:1] * 2, written_on_one_rank) == ["model.norm.weight", HEAD]
    assert sent_after(folders, contextlib.nullcontext) == [EMBEDDING]


def test_only_the_tensors_that_differ_are_sent(copies):
    run_on_gpus(2, what_is_sent, copies, backend="nccl")
