"""Saves of DeepSpeed's layouts whose files or orders do not belong together."""

import functools
import shutil

import pytest
import torch
import torch.distributed as dist

import paraminit
from paraminit import WeightsError
from paraminit.weights import open_weights
from tests.converting.common import refused
from tests.ranks import run_cases

pytest.importorskip("deepspeed")
from tests.resuming import split_jobs as jobs

pytestmark = pytest.mark.slow


def a_file_of_another_step_is_named(layout, precision, pattern, root):
    engine = jobs.start(layout, 0, precision)
    for tag in ("first", "later"):
        jobs.train(engine, 2)  # the warm-up's first rates are 0
        engine.save_checkpoint(root, tag)
    if dist.get_rank() == 0:
        open_weights(root / "first")
        shutil.copy(next(root.glob(f"later/{pattern}*")), root / "first")
        with pytest.raises(
            WeightsError, match=f"different saves. These have other values: {pattern}"
        ):
            open_weights(root / "first")
    dist.barrier()
    with pytest.raises(WeightsError, match=pattern):
        paraminit.load(engine, root / "first", optimizer=engine.optimizer)


def start_with(name, listed, model=None):
    """At stage 0, with an optimizer of `listed(model)`."""
    jobs.kit.forget_groups()
    layout = jobs.LAYOUTS[name]
    model = (layout.own or layout.plain)() if model is None else model
    optimizer, config = torch.optim.AdamW(listed(model)), layout.config(0)
    return jobs.quick_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def a_second_name_for_buffers_is_not_a_parameter(root):
    def start():
        jobs.kit.forget_groups()
        model = jobs.LAYOUTS["moe"].own()
        model.first = model.second = torch.nn.BatchNorm1d(3, affine=False)
        return start_with("moe", lambda model: model.parameters(), model)

    jobs.train(engine := start(), 2)
    engine.save_checkpoint(root)
    resumed = start()
    paraminit.load(resumed, root, optimizer=resumed.optimizer)
    assert jobs.train(resumed, 2) == jobs.train(engine, 2)


def saved_names_decide_between_equal_shapes(root):
    def swapped(model):
        pairs = list(model.named_parameters())
        at = [number for number, (name, _) in enumerate(pairs) if name.endswith("up_proj.weight")]
        pairs[at[0]], pairs[at[1]] = pairs[at[1]], pairs[at[0]]
        return pairs

    jobs.positions("autotp"), jobs.positions("autotp_of_4")
    jobs.train(engine := start_with("autotp", swapped), 2)
    engine.save_checkpoint(root)
    state = jobs.whole_state("autotp", engine)
    engine = start_with("autotp_of_4", torch.nn.Module.parameters)
    paraminit.load(engine, root, optimizer=engine.optimizer)
    jobs.assert_same_state(jobs.whole_state("autotp_of_4", engine), state)


def a_frozen_layer_without_its_file_is_missed(root):
    from deepspeed.pipe import LayerSpec, PipelineModule

    jobs.kit.forget_groups()
    layers = [LayerSpec(torch.nn.Embedding, jobs.kit.VOCABULARY, 8)]
    layers += [LayerSpec(torch.nn.Linear, 8, width) for width in (8, 8, 8, jobs.kit.VOCABULARY)]
    model = PipelineModule(layers, 2, loss_fn=jobs.kit.cross_entropy, partition_method="uniform")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith("3."))
    jobs.train(engine := start_with("pipeline", torch.nn.Module.parameters, model), 1)
    engine.save_checkpoint(root, "last")
    if dist.get_rank() == 0:
        (whole,) = open_weights(root)
        assert not whole.may_lack_files and not whole.notes
        next(root.glob("last/layer_03*")).unlink()
        assert "Name one with --model" in refused(root, root / "out")
        assert "layers [3] have no file" in open_weights(root)[0].notes[0]


def copies_that_have_trained_apart_are_refused(root):
    engine = jobs.start("autotp", 0)
    engine.module.model.norm.weight.data += dist.get_rank() % 2
    engine.save_checkpoint(root)
    with pytest.raises(WeightsError, match=r"ranks 0 and 1 have different values for model\.norm"):
        paraminit.load(engine, root, optimizer=engine.optimizer)
    own, engine = engine.module.model.norm.weight.clone(), jobs.start("autotp", 0, seed=1)
    with paraminit.enable():
        engine.load_checkpoint(root)
    assert torch.equal(engine.module.model.norm.weight, own)


CASES = {
    f"{layout} {precision}": functools.partial(
        a_file_of_another_step_is_named, layout, precision, pattern
    )
    for layout, precision, pattern in (
        ("moe", "bf16", "layer_0_expert_3"),
        ("autoep", "bf16", "layer_1_expert_3"),
        ("autoep", "fused", "layer_0_expert_1"),
        ("pipeline", "fp16", "layer_03"),
    )
} | {
    each.__name__: each
    for each in (
        a_second_name_for_buffers_is_not_a_parameter,
        saved_names_decide_between_equal_shapes,
        a_frozen_layer_without_its_file_is_missed,
        copies_that_have_trained_apart_are_refused,
    )
}


def cases(root):
    return {name: functools.partial(case, root / name) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_cases(4, cases, tmp_path_factory.mktemp("mismatches"))


@pytest.mark.parametrize("case", CASES)
def test_what_does_not_belong_together_is_not_joined(case, outcomes):
    assert outcomes[case] is None, outcomes[case]
