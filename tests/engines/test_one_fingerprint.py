"""One seed gives one model under every engine, and that model trains as in one process."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import paraminit
from tests.engines import jobs
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed, start_engine, zero_config


def ddp():
    model = jobs.lazy()
    paraminit.materialize(model, group=dist.group.WORLD)
    return DistributedDataParallel(model, init_sync=False)


def fsdp1():
    return paraminit.shard_fsdp1(jobs.lazy())


def fsdp2(mesh=None):
    model = paraminit.shard(jobs.lazy(), mesh=mesh)
    paraminit.materialize(model)
    return model


def hsdp():
    return fsdp2(jobs.mesh_of(replicate=2, shard=2))


def fsdp2_over_tensor_parallel():
    mesh = jobs.mesh_of(dp=2, tp=2)
    model = paraminit.shard(jobs.tensor_parallel(jobs.lazy(), mesh["tp"]), mesh=mesh["dp"])
    paraminit.materialize(model)
    return model


def zero(stage):
    quick_deepspeed()
    config = zero_config(stage, stage3_param_persistence_threshold=40)
    torch.manual_seed(0)
    with paraminit.InitContext(deepspeed=config):
        model = jobs.llama()
    return start_engine(model, config, lr=jobs.LEARNING_RATE)


# By world size: the name, how to build it, and how many ranks in a row see the same batch.
LAYOUTS = {
    2: [
        ("DDP", ddp, 1),
        ("FSDP1", fsdp1, 1),
        ("FSDP2", fsdp2, 1),
        ("ZeRO-1", lambda: zero(1), 1),
        ("ZeRO-2", lambda: zero(2), 1),
        ("ZeRO-3", lambda: zero(3), 1),
    ],
    3: [("FSDP2", fsdp2, 1)],
    4: [("HSDP 2×2", hsdp, 1), ("FSDP2 × TP 2×2", fsdp2_over_tensor_parallel, 2)],
}


def build_and_train():
    rank, world = dist.get_rank(), dist.get_world_size()
    rows = {}
    for name, build, width in LAYOUTS[world]:
        model = build()
        before = paraminit.fingerprint(model)
        losses = jobs.train_on_all_ranks(model, rank // width, world // width)
        rows[f"{name} on {world} ranks"] = before, losses, paraminit.fingerprint(model)
    return rows


def test_every_engine_gives_the_plain_model_and_its_losses():
    model = jobs.plain()
    expected, expected_losses = paraminit.fingerprint(model), jobs.train(model)
    print(f"\n{expected}  {expected_losses.tolist()}  plain")
    for world in LAYOUTS:
        ranks = run_ranks(world, build_and_train)
        for name, (digest, losses, trained) in ranks[0].items():
            print(f"{digest}  {losses.tolist()}  {name}")
            assert {rows[name][0] for rows in ranks} == {expected}, name
            torch.testing.assert_close(losses, expected_losses, rtol=1e-6, atol=0, msg=name)
            assert {rows[name][2] for rows in ranks} == {trained} != {expected}, name
