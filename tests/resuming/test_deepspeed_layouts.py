"""DeepSpeed's saves under tensor, expert and pipeline parallelism: read whole, and resumed."""

import functools
import os
import shutil
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import paraminit
from paraminit import WeightsError
from paraminit.integrations.trainers.resuming import steps
from paraminit.weights import open_weights
from tests.converting.common import convert, refused
from tests.ranks import run_cases
from tests.weights.common import assert_same, contents, read

pytest.importorskip("deepspeed")
from tests.resuming import split_jobs as jobs


class Job(NamedTuple):
    layout: str
    stage: int
    precision: str | None = None

    def __str__(self):
        return "-".join(str(each) for each in self if each is not None)


@functools.cache
def saved(root, job):
    """Trains for two steps and saves. Returns the state then, and the next losses."""
    jobs.positions(job.layout)
    jobs.train(engine := jobs.start(*job), 2)
    engine.save_checkpoint(root / str(job), "last", client_state={"epoch": 7})
    state, extras = jobs.whole_state(job.layout, engine), jobs.extras(engine)
    if dist.get_rank() == 0:
        torch.save(state, root / f"{job}.pt")
    losses = jobs.train(engine, 2)
    engine.save_checkpoint(root / f"{job} later", "last")
    return state, extras, losses


def reads(root, job):
    masters = saved(root, job)[0]["master"]
    if dist.get_rank() or job.layout == "mpu":
        return
    plain = jobs.LAYOUTS[job.layout].plain()
    tensors = open_weights(root / str(job))[0].tensors
    if job.layout.startswith("pipeline") and job.stage == 0 and job.precision != "bf16":
        # Only a partitioned optimizer saves the key of a tied layer.
        tensors["tied_modules.embed.weight"] = tensors.pop("0.weight")
    assert tensors.keys() == plain.state_dict().keys()
    first_names = {parameter: name for name, parameter in plain.named_parameters()}
    for name, tensor in plain.state_dict(keep_vars=True).items():
        expected = masters[first_names[tensor]] if tensor in first_names else tensor
        if job.stage and tensor in first_names:
            assert tensors[name].dtype == torch.float32
        expected = expected.to(tensors[name].dtype)
        assert torch.equal(read(tensors[name]), expected), name
        region = tuple(slice(size // 3, size - size // 4) for size in expected.shape)
        assert torch.equal(read(tensors[name], region), expected[region]), name


def resumes(root, source, target, way):
    state, extras, losses = saved(root, source)
    folder = root / str(source)
    if way == "own_format":
        jobs.train(engine := jobs.start(*source), 2)
        folder = root / f"{source} for {target}"
        paraminit.save(engine, folder, optimizer=engine.optimizer)
    jobs.positions(target.layout)
    engine = jobs.start(*target, seed=2)
    if way == "enabled":
        with paraminit.enable(), mock.patch.object(steps, "restore", wraps=steps.restore) as ours:
            assert engine.load_checkpoint(folder)[1]["epoch"] == 7
        assert ours.called == (source != target)
    else:
        paraminit.load(engine, folder, optimizer=engine.optimizer)
    jobs.assert_same_state(jobs.whole_state(target.layout, engine), state)
    assert jobs.extras(engine) == extras
    found = jobs.train(engine, 2)
    if source == target:
        assert found == losses
    else:
        is_exact = source.precision is None and target.precision is None
        assert found == pytest.approx(losses, rel=1e-4 if is_exact else 2e-2)


def refuses_on_all_ranks(root):
    """Rank 0 could read all that it needs, and must still raise and change nothing."""
    saved(root, job := Job("moe", 2))
    if dist.get_rank() == 0:
        copy = shutil.copytree(root / str(job), root / "damaged")
        next(copy.rglob("layer_0_expert_3_*")).unlink()
    dist.barrier()
    engine = jobs.start(*job, seed=1)
    before = [parameter.clone() for parameter in engine.parameters()]
    with pytest.raises(WeightsError, match=r"layer_0_expert_3_mp_rank_00.* is missing"):
        paraminit.load(engine, root / "damaged", optimizer=engine.optimizer)
    with paraminit.enable(), pytest.raises(WeightsError, match=r"layer_0_expert_3.* is missing"):
        engine.load_checkpoint(root / "damaged")
    assert all(map(torch.equal, engine.parameters(), before)) and engine.global_steps == 0


def resumes_an_optimizer_from_before_autoep(root):
    def start(name, seed):
        jobs.kit.forget_groups()
        model = (layout := jobs.LAYOUTS[name]).plain(seed=seed)
        optimizer = torch.optim.AdamW(model.parameters())
        config = layout.config(0)
        return jobs.quick_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]

    jobs.positions("autoep"), jobs.positions("autoep_of_4")
    jobs.train(engine := start("autoep", 0), 2)
    engine.save_checkpoint(root / "listed")
    state = jobs.whole_state("autoep", engine)
    engine = start("autoep_of_4", 1)
    paraminit.load(engine, root / "listed", optimizer=engine.optimizer)
    jobs.assert_same_state(jobs.whole_state("autoep_of_4", engine), state)


def routers_and_a_head_of_their_shape_keep_their_own_moments(root):
    def start(is_made_first):
        jobs.kit.forget_groups()
        torch.manual_seed(0)
        model = (layout := jobs.LAYOUTS["autoep"]).plain()
        model.extra = torch.nn.Linear(*model.model.layers[0].mlp.gate.weight.shape[::-1], False)
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(key.endswith(("gate.weight", "extra.weight")))
        trained = [each for each in model.parameters() if each.requires_grad]
        given = {"optimizer": torch.optim.AdamW(trained) if is_made_first else torch.optim.AdamW}
        return jobs.quick_deepspeed().initialize(model=model, config=layout.config(0), **given)[0]

    def moments(engine):
        trained = {name: p for name, p in engine.named_parameters() if p.requires_grad}
        return {name: engine.optimizer.state[p]["exp_avg"] for name, p in trained.items()}

    for is_made_first in (True, False):
        engine, folder = start(is_made_first), root / f"routers {is_made_first}"
        for number, parameter in enumerate(engine.optimizer.param_groups[0]["params"]):
            parameter.grad = torch.full_like(parameter, number + 1.0)
        engine.optimizer.step()
        engine.save_checkpoint(folder)
        paraminit.load(resumed := start(is_made_first), folder, optimizer=resumed.optimizer)
        assert_same(moments(resumed), moments(engine))


def cases(root, jobs_to_read, pairs):
    found = {f"read {job}": functools.partial(reads, root, job) for job in jobs_to_read}
    for source, target, way in pairs:
        found[f"{source} to {target} {way}"] = functools.partial(resumes, root, source, target, way)
    return found


def pair(source, target, way="load"):
    def job(text):
        layout, stage, *precision = text.split()
        return Job(layout, int(stage), *precision)

    return job(source), job(target), way


QUICK_PAIRS = [
    pair("autotp 2 bf16", "autotp_of_4 1 bf16", "enabled"),
    pair("folded 1", "autoep_of_4 2"),
    pair("moe 2", "moe_of_4 1", "own_format"),
    pair("pipeline 1", "pipeline_of_4 0", "enabled"),
    pair("mpu 1", "marked 2"),
]
QUICK = [source for source, _, _ in QUICK_PAIRS], QUICK_PAIRS

_MAIN = ("autotp", "autoep", "folded", "moe", "pipeline")
_READ = [
    Job(name, stage, precision)
    for name in _MAIN
    for stage in jobs.LAYOUTS[name].stages
    for precision in (None, "bf16", "fp16")
]
_READ += [
    Job(name, stage, "bf16")
    for name in [*jobs.kit.LAYOUTS, "autoep_data_first"]
    if name not in _MAIN
    for stage in (0, min(2, max(jobs.LAYOUTS[name].stages)), max(jobs.LAYOUTS[name].stages))
]
# Below stage 3, DeepSpeed's row-parallel layer fails on Falcon's addition in place.
_READ = [job for job in _READ if job.layout != "autotp_fused_qkv" or job.stage == 3]
_OTHER_DEGREES = [
    ("autotp 0", "autotp_of_4 0"),
    ("autotp 0 bf16", "llama 3 bf16"),
    ("autotp 0 fused", "autotp_of_4 0 fused"),
    ("autoep 0 fused", "autoep_of_4 0 fused"),
    ("pipeline 0 bf16", "pipeline_of_4 0 bf16"),
    ("autotp 1 fp16", "autotp_of_4 2 fp16"),
    ("autotp 3 bf16", "llama 2 bf16"),
    ("autotp_of_4 0", "autotp 3"),
    ("autotp_tied 0 bf16", "autotp_tied_vocabulary 0 bf16"),
    ("autotp_of_4 2", "autotp 0"),
    ("llama 0", "autotp 1"),
    ("llama 3 bf16", "autotp 0 bf16"),
    ("autotp_tied_vocabulary 0", "autotp_tied 2"),
    ("autotp_uneven 2", "autotp_uneven 3"),
    ("autotp_packed 1", "autotp_packed 3"),
    ("autotp_heads_interleaved 2", "autotp_heads_interleaved 0"),
    ("autoep 0", "autoep_of_4 1"),
    ("autoep 0 fp16", "folded 2 fp16"),
    ("autoep 2 bf16", "autoep_of_4 2 bf16"),
    ("autoep 3 bf16", "mixtral 1"),
    ("autoep_data_first 1", "autoep 1"),
    ("folded 0", "mixtral 0"),
    ("folded_shared 0 bf16", "autoep_shared 3 bf16"),
    ("mixtral 2", "autoep 3"),
    ("mixtral 0", "autoep 0"),
    ("moe 0", "moe_of_4 0"),
    ("moe 1 bf16", "moe_of_4 1 bf16"),
    ("moe_of_4 0 bf16", "moe_of_1 2 bf16"),
    ("pipeline 0", "pipeline_of_4 0"),
    ("pipeline 1 bf16", "pipeline_of_4 1 bf16"),
    ("pipeline_of_4 0 fp16", "pipeline_of_1 1 fp16"),
    ("pipeline_of_4 1", "stacked 3"),
    ("stacked 2", "pipeline 1"),
    ("mpu 0", "mpu 3"),
    ("marked 2", "mpu 1"),
]
_SAME = ["autotp 2 bf16", "autoep 3", "autoep 0 bf16", "folded 1", "moe 2", "pipeline 1", "mpu 1"]
SLOW = {
    "read": ([*dict.fromkeys(_READ)], []),
    **{
        way: ([], [pair(*each, way) for each in [*_OTHER_DEGREES, *zip(_SAME, _SAME, strict=True)]])
        for way in ("load", "enabled", "own_format")
    },
}


def quick_cases(root):
    others = (
        refuses_on_all_ranks,
        resumes_an_optimizer_from_before_autoep,
        routers_and_a_head_of_their_shape_keep_their_own_moments,
    )
    return cases(root, *QUICK) | {case.__name__: functools.partial(case, root) for case in others}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return root, run_cases(4, quick_cases, root)


@pytest.mark.parametrize("case", list(quick_cases(None)))
def test_a_save_is_the_whole_model_and_resumes_under_another_degree(case, quick):
    assert quick[1][case] is None, quick[1][case]


def removed(pattern):
    return lambda save, later: next(save.glob(pattern)).unlink()


def cut(pattern):
    return lambda save, later: os.truncate(next(save.glob(pattern)), 600)


def of_a_later_step(pattern):
    return lambda save, later: shutil.copy(next(later.glob(pattern)), save)


def added(pattern, name):
    return lambda save, later: shutil.copy(next(save.glob(pattern)), save / name)


@pytest.mark.parametrize(
    ("job", "damage", "words"),
    [
        ("autotp-2-bf16", removed("mp_rank_01*"), "mp_rank_01_model_states.pt is missing"),
        ("autotp-2-bf16", removed("*1_mp_rank_01_o*"), "rank 1's file .mp_rank_01_optim.* missing"),
        ("autotp-2-bf16", cut("mp_rank_01*"), "mp_rank_01_model_states.pt: it is truncated"),
        ("autotp-2-bf16", of_a_later_step("mp_rank_01*"), "mp_rank_01_model.* from another save"),
        ("autotp-2-bf16", of_a_later_step("*1_mp_rank_01_o*"), "1_mp_rank_01_optim.* another save"),
        ("autotp-2-bf16", added("mp_rank_01*", "mp_rank_02_model_states.pt"), "wrote mp_rank_02"),
        ("folded-1", removed("layer_1_expert_3*"), "layer_1_expert_3_mp_rank_01.* is missing"),
        ("folded-1", of_a_later_step("layer_0_expert_1*"), "layer_0_expert_1.* different saves"),
        ("moe-2", cut("layer_0_expert_2*"), "layer_0_expert_2.*truncated"),
        ("moe-2", of_a_later_step("layer_0_expert_2*"), "layer_0_expert_2.* different saves"),
        ("moe-2", added("*expert_2*", "layer_0_expert_3_mp_rank_00_model_states.pt"), "it holds"),
        ("pipeline-1", removed("layer_04*"), "layer_04.* is missing"),
        ("pipeline-1", of_a_later_step("layer_03*"), "layer_03.* different saves"),
        ("pipeline-1", of_a_later_step("layer_00*"), "layer_00.* different saves"),
    ],
)
def test_a_missing_cut_or_foreign_file_is_named(job, damage, words, quick, tmp_path):
    save = shutil.copytree(quick[0] / job / "last", tmp_path / "last")
    damage(save, quick[0] / f"{job} later" / "last")
    with pytest.raises(WeightsError, match=words):
        contents(save)


def with_masters(root, job, model):
    masters = torch.load(root / f"{job}.pt")["master"]
    assert not model.load_state_dict(masters, strict=False).unexpected_keys
    return model


@pytest.mark.parametrize("job", ["autotp-2-bf16", "folded-1"])
def test_convert_and_weights_give_the_whole_model(job, quick, tmp_path):
    build = jobs.LAYOUTS[job.partition("-")[0]].plain
    (expected := with_masters(quick[0], job, build())).save_pretrained(tmp_path / "expected")
    convert(quick[0] / job, tmp_path / "out", "--model", tmp_path / "expected")
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "expected")))
    paraminit.load(model := build(seed=1), quick[0] / job, strict=True)
    assert_same(model.state_dict(), expected.state_dict())


def test_the_shards_of_mpu_join_only_by_a_model_s_marks(quick, tmp_path):
    save, out = quick[0] / "mpu-1", tmp_path / "out"
    assert "only a model can say" in refused(save, out)
    assert "up.weight" in refused(save, out, "--model", "tests.engines.deepspeed_layouts:Gated")
    with pytest.raises(WeightsError, match="2 tensor-parallel ranks each saved"):
        paraminit.load(jobs.kit.Gated(), save, on_mismatch="overlap")
    convert(save, out, "--model", "tests.resuming.split_jobs:marked")
    expected = with_masters(quick[0], "mpu-1", jobs.marked()).state_dict()
    assert_same(load_file(out / "model.safetensors"), expected)
    paraminit.load(model := jobs.marked(), save)
    assert_same(model.state_dict(), expected)


def test_deepspeed_is_not_imported_to_read(quick):
    with mock.patch.dict(sys.modules, {name: None for name in sys.modules if "deepspeed" in name}):
        assert "model.layers.0.mlp.experts.gate_up_proj" in contents(quick[0] / "folded-1")


def _batches():
    """Every engine leaves its process groups behind, so the ranks are started anew now and then."""
    for kind, (jobs_to_read, pairs) in SLOW.items():
        for start in range(0, max(len(jobs_to_read), len(pairs)), 8):
            part = slice(start, start + 8)
            yield pytest.param(jobs_to_read[part], pairs[part], id=f"{kind}-{start}")


@pytest.mark.slow
@pytest.mark.parametrize(("jobs_to_read", "pairs"), list(_batches()))
def test_every_layout_stage_and_precision(jobs_to_read, pairs, tmp_path):
    outcomes = run_cases(4, cases, tmp_path, jobs_to_read, pairs)
    assert not {case: error for case, error in outcomes.items() if error}
