"""`resume_from_checkpoint` with the line. `make test-resuming` runs every pair of engines."""

import functools
import json
import os
import re
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from peft.optimizers import create_loraplus_optimizer
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

import paraminit
from paraminit.ranks.dtensor import local
from paraminit.resuming.staging import StagedState
from tests.integrations.trainers.common import SIZES, WORDS, save_llama
from tests.ranks import run_cases
from tests.resuming import sweep
from tests.resuming.jobs import Run, assert_same_state
from tests.resuming.trainers import checkpoint_in, script, train, trainer_for, with_lora

DDP, ZERO2, ZERO3, FSDP1, FSDP2 = map(Run, ("ddp", "zero2", "zero3", "fsdp1", "fsdp2"))
SPREAD = [
    (Run("zero3", "bf16"), Run("fsdp2", "bf16")),
    (Run("zero3", "bf16"), Run("zero2", "bf16")),
    (Run("fsdp1-sharded"), Run("fsdp1-sharded")),
    (Run("fsdp1-sharded"), DDP),
    (Run("ddp", lora=True), Run("zero3", lora=True)),
]


def test_a_spread_of_pairs_goes_on_with_the_same_state_on_more_ranks(tmp_path):
    problems = sweep.run_pairs(SPREAD, tmp_path, (2, 3))
    assert not any(problems.values()), "\n".join(filter(None, problems.values()))


def saved(root, run, **options):
    """The checkpoint of a stock job. The cases share those that have no options."""
    if options or not (root / f"{run}.pt").exists():
        on_first_rank(shutil.rmtree, root / str(run), ignore_errors=True)
        sweep.save(run, root, **options)
    return checkpoint_in(root / str(run))


def on_first_rank(function, *args, **kwargs):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*args, **kwargs)
    dist.barrier()


def apart(root, name):
    on_first_rank(shutil.copytree, root / "base", root / name / "base")
    return root / name


class Beginning(TrainerCallback):
    def __init__(self, look):
        self._look, self.seen = look, None

    def on_train_begin(self, *args, **kwargs):
        self.seen = self._look()


def seen_at_start(root, run, checkpoint, look, enabled=True, change=lambda _: None, **options):
    """What `look(trainer)` gives once the job has resumed, the next losses, and what was said."""
    with script(enabled) as said:
        trainer = trainer_for(run, root / "base", root / "unused", **options)
        trainer.notes.is_on = False
        change(trainer)
        trainer.add_callback(beginning := Beginning(lambda: look(trainer)))
        _, losses = train(trainer, checkpoint)
    return beginning.seen, losses, said


def everything(trainer):
    """This rank's weights and state, the groups and the schedule."""
    optimizer = trainer.optimizer.optimizer
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    groups = json.dumps(groups, sort_keys=True)  # FSDP2's broadcast turns tuples into lists
    state = [
        {key: (value.dtype, local(value).tolist()) for key, value in optimizer.state[p].items()}
        for group in optimizer.param_groups
        for p in group["params"]
        if p in optimizer.state and local(p).numel()
    ]
    weights = [local(p).tolist() for p in trainer.model.parameters()]
    return weights, state, groups, trainer.lr_scheduler.state_dict()


def assert_is_stock(root, run, checkpoint, **options):
    *plain, _ = seen_at_start(root, run, checkpoint, everything, enabled=False, **options)
    *ours, said = seen_at_start(root, run, checkpoint, everything, **options)
    assert ours == plain
    return said


def a_full_fsdp_checkpoint_is_read_by_region_with_the_stock_result(run, root):
    said = assert_is_stock(root, run, saved(root, run))
    assert ["AdamW at step 2" in line for line in said.restored()] == [True] * (not dist.get_rank())


def a_setting_that_only_stock_restores_leaves_the_optimizer_to_stock(root):
    said = assert_is_stock(root, FSDP2, saved(root, FSDP2), optim="adamw_torch_fused")
    assert "AdamW" not in str(said.restored())


def a_subclass_s_steps_run(after, root):
    calls = []

    class Counting(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            calls.append(checkpoint)
            super()._load_optimizer_and_scheduler(checkpoint)

        def _load_scaler(self, checkpoint):
            calls.append(checkpoint)
            super()._load_scaler(checkpoint)

    checkpoint = saved(root, before := Run("zero3", "bf16"))
    for_after = functools.partial(trainer_for, after, root / "base", root / "unused", Counting)
    with script(enabled=True):
        state, losses = train(for_after(), checkpoint)
    expected_state, expected_losses = torch.load(root / f"{before}.pt")
    assert_same_state(state, expected_state)
    assert losses == pytest.approx(expected_losses, abs=2e-2) and calls == [str(checkpoint)] * 2


def a_subclass_may_start_a_new_optimizer(root):
    class Restarting(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    checkpoint = saved(root, ZERO2)
    assert_is_stock(root, DDP, checkpoint, kind=Restarting)
    seen, losses, _ = seen_at_start(root, FSDP2, checkpoint, everything, kind=Restarting)
    assert not seen[1]
    assert losses[0] == pytest.approx(torch.load(root / f"{ZERO2}.pt")[1][0], abs=1e-4)


def a_deleted_zero_save_leaves_the_weights_to_stock_with_a_warning(root):
    checkpoint = saved(root := apart(root, "deleted"), ZERO2)
    on_first_rank(shutil.rmtree, checkpoint / "global_step2")
    said = assert_is_stock(root, DDP, checkpoint)
    assert sum("starts a new optimizer" in each for each in said.warnings) == (not dist.get_rank())


def without_the_scheduler_s_file_the_optimizer_is_new_as_in_stock(root):
    checkpoint = saved(root := apart(root, "no-scheduler"), FSDP2)
    on_first_rank((checkpoint / "scheduler.pt").unlink)
    said = assert_is_stock(root, FSDP2, checkpoint)
    assert sum("no scheduler.pt" in each for each in said.warnings) == (not dist.get_rank())


def fsdp1_s_sharded_state_is_restored_also_after_the_stock_loader(root):
    saved(root, run := Run("fsdp1-sharded"))
    sweep.resume(run, run, root, optim="adamw_torch_fused", lines=2)


def named(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False), "tuned")


def prompted(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(model, config)


def with_reference(model, seed=0):
    """Both adapters are active, and so show in the loss."""
    model = with_lora(model)
    torch.manual_seed(seed)
    model.add_adapter("reference", model.peft_config["default"])
    model.base_model.set_adapter(["default", "reference"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".default." in name)
    return model


def with_own_reference(model):
    """ZeRO-3 saves no frozen adapter, so the script has to build the same one."""
    return with_reference(model)


def adapters_move(adapt, before, afters, root):
    saved(root := apart(root, f"{adapt.__name__}-{before}"), before, adapt=adapt)
    adapt = functools.partial(adapt, seed=1) if adapt is with_reference else adapt
    for after in afters:
        sweep.resume(before, after, root, adapt=adapt)


def the_best_model_may_be_of_the_earlier_job(before, after, root):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    # The loss falls, so the earlier checkpoint stays the best.
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    checkpoint = saved(root := apart(root, f"best-{after}"), before, **options)
    best = json.loads((checkpoint / "trainer_state.json").read_text())["best_metric"]
    with script(enabled=True):
        output = checkpoint.parent
        trainer = trainer_for(after, root / "base", output, load_best_model_at_end=True, **options)
        train(trainer, checkpoint)
        assert trainer.state.best_model_checkpoint == str(checkpoint)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(best, abs=1e-4)


def the_loss_scale_moves_between_deepspeed_and_a_grad_scaler(root):
    zero, ddp = Run("zero2", "fp16"), Run("ddp", "fp16")
    look = lambda trainer: trainer.accelerator.scaler.get_scale()  # noqa: E731
    assert seen_at_start(root, ddp, saved(root, zero), look)[0] == 2**9
    scale = torch.load((checkpoint := saved(root, ddp)) / "scaler.pt")["scale"]
    look = lambda trainer: trainer.deepspeed.optimizer.loss_scale  # noqa: E731
    assert seen_at_start(root, zero, checkpoint, look)[0] == scale != 2**9


def deepspeed_s_scheduler_goes_on_under_trainer_s(root):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    root = apart(root, "scheduler")
    checkpoint = saved(root, ZERO2, deepspeed={"optimizer": optimizer}, weight_decay=0.01)
    assert not (checkpoint / "scheduler.pt").exists()
    look = lambda trainer: trainer.lr_scheduler.get_last_lr()  # noqa: E731
    assert seen_at_start(root, FSDP2, checkpoint, look)[0] == [0.005, 0.005]


def another_global_batch_is_told_of_once(run, root):
    checkpoint = saved(root, run)
    for batch, count in ((6, 0), (4, 1)):
        said = seen_at_start(root, DDP, checkpoint, id, batch=batch)[2]
        told = [each for each in said.warnings if "global batch" in each]
        assert len(told) == count * (not dist.get_rank())
    assert all("batch of 6, and this run has 4" in each and "seen again" in each for each in told)


def assert_refused(root, run, checkpoint, match, error=paraminit.WeightsError, **options):
    with script(enabled=False):
        before = paraminit.fingerprint(trainer_for(run, root / "base", root, **options).model)
    with script(enabled=True):
        trainer = trainer_for(run, root / "base", root / "unused", **options)
        with pytest.raises(error, match=match) as raised:
            train(trainer, checkpoint)
        assert paraminit.fingerprint(trainer.model) == before and not trainer.optimizer.state
    assert "=" not in str(raised.value)


def shallow(model):
    model.config.num_hidden_layers = 1
    return AutoModelForCausalLM.from_config(model.config)


def another_job_is_refused_before_anything_changes(root):
    assert_refused(root, DDP, saved(root, ZERO2), "not this SGD.*do not resume", optim="sgd")
    assert_refused(root, FSDP2, saved(root, FSDP2), "not this SGD", optim="sgd")
    assert_refused(root, FSDP2, saved(root, ZERO2), "model.layers.1.", adapt=shallow)
    with script(enabled=False):
        trainer = trainer_for(DDP, root / "base", root / "factored", optim="adafactor")
        trainer.notes.is_on = False
        train(trainer)
    checkpoint = checkpoint_in(root / "factored")
    assert_refused(root, FSDP2, checkpoint, "embed_tokens.weight.*Adafactor", optim="adafactor")


def a_failure_on_one_rank_stops_all_and_changes_nothing(root):
    add_state = (
        mock.Mock(side_effect=OSError("no disk")) if dist.get_rank() else StagedState.add_state
    )
    checkpoint = saved(root, ZERO2)
    with mock.patch.object(StagedState, "add_state", add_state):
        assert_refused(root, FSDP2, checkpoint, "no disk", (OSError, RuntimeError))


def with_experts(root):
    """Mixtral's experts and router have other names in its files than in the model."""

    def save():
        experts = {"num_local_experts": 3, "experts_implementation": "eager"}
        experts["num_key_value_heads"] = SIZES["num_attention_heads"]
        config = transformers.MixtralConfig(
            vocab_size=WORDS, num_hidden_layers=1, **SIZES, **experts
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(root / "base")

    on_first_rank(save)
    return root


def converted_weights_are_restored_under_ddp(root):
    saved(root := with_experts(root / "converted"), DDP)
    said = sweep.resume(DDP, DDP, root)
    assert ["converted" in line for line in said.restored()] == [True] * (not dist.get_rank())
    with script(enabled=True):
        trainer = trainer_for(DDP, root / "base", root / "unused")
        trainer.state.best_model_checkpoint = best = str(checkpoint_in(root / str(DDP)))
        trainer._load_best_model()
        paraminit.materialize(trainer.model)
        loaded = paraminit.fingerprint(trainer.model.cpu())
    assert loaded == paraminit.fingerprint(AutoModelForCausalLM.from_pretrained(best))


def weights_that_are_not_converted_are_left_to_stock(root):
    assert not assert_is_stock(root, DDP, saved(root, DDP)).restored()


def on_experts(model):
    targets = {"target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **targets)
    return peft.get_peft_model(model, config)


def nested_adapters_move(root):
    adapters_move(on_experts, DDP, (ZERO2, FSDP2), with_experts(root / "nested"))


def resized(model):
    model.resize_token_embeddings(WORDS + 5, mean_resizing=False)
    config = peft.LoraConfig(r=2, modules_to_save=["lm_head", "embed_tokens"])
    return peft.get_peft_model(model, config)


class WithLoraPlus(Trainer):
    """Two of its four groups are empty, and DeepSpeed drops those."""

    def create_optimizer(self, *args):
        self.optimizer = self.optimizer or create_loraplus_optimizer(
            self.model, torch.optim.AdamW, lr=1e-2, loraplus_lr_ratio=4
        )
        return self.optimizer


def lora_plus_moves(before, after, root):
    options = {"kind": WithLoraPlus, "adapt": with_lora}
    saved(root := apart(root, f"plus-{before}"), before, **options)
    sweep.resume(before, after, root, **options)


def grouped(*groups):
    """A `Trainer` whose groups each have a rate, and the parameters with some part in the name."""

    class Grouped(Trainer):
        def create_optimizer(self, *args):
            named = list(self.model.named_parameters())
            self.optimizer = self.optimizer or torch.optim.AdamW(
                {"params": [p for name, p in named if re.search(part, name)], "lr": lr}
                for part, lr in groups
            )
            return self.optimizer

        def _load_optimizer_and_scheduler(self, checkpoint):  # so each part has a step of its own
            super()._load_optimizer_and_scheduler(checkpoint)

    return Grouped


def a_scheduler_s_rates_follow_the_parameters(root):
    mlp, rest = ("mlp", 3e-2), ("^(?!.*mlp)", 4e-3)
    saved(root := apart(root, "regrouped"), ZERO2, kind=grouped(mlp, rest))
    sweep.resume(ZERO2, DDP, root, lines=2, kind=grouped(rest, mlp))
    split = grouped(("mlp.down", 3e-2), rest, ("mlp.(up|gate)", 3e-2))
    sweep.resume(ZERO2, ZERO3, root, lines=2, kind=split)
    sweep.resume(ZERO2, ZERO2, root, lines=2, kind=grouped(rest, mlp))
    for run in (FSDP1, FSDP2):  # whose own loaders go by position
        saved(root, run, kind=grouped(mlp, rest))
        sweep.resume(run, run, root, lines=3, kind=grouped(rest, mlp))


def a_position_goes_on_under_the_other_kind_of_scheduler(root):
    auto = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    scheduler = {"type": "WarmupDecayLR", "params": auto | {"total_num_steps": "auto"}}
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    configured = {"deepspeed": {"optimizer": optimizer, "scheduler": scheduler}}
    jobs = {"ddp": (DDP, {}), "zero": (ZERO2, {}), "configured": (ZERO2, configured)}
    root, usual = apart(root, "position"), {"warmup_steps": 3, "weight_decay": 0.0}

    def rates(name, checkpoint=None):
        """The rate that each step is about to use."""
        (run, options), seen = jobs[name], []
        with script(enabled=checkpoint is not None) as said:
            output = root / ("unused" if checkpoint else name)
            trainer = trainer_for(run, root / "base", output, **usual, **options)
            trainer.notes.on_step_begin = lambda *_, **__: seen.append(
                [group["lr"] for group in trainer.optimizer.param_groups]
            )
            train(trainer, checkpoint)
        return seen, said.restored()

    uninterrupted = {name: rates(name)[0] for name in jobs}
    for other in ("ddp", "zero"):
        for before, after in ((other, "configured"), ("configured", other)):
            seen, lines = rates(after, checkpoint_in(root / before))
            assert seen == uninterrupted[after][2:] and seen, (before, after)
            assert dist.get_rank() or "step 2, with the rates of this job's own" in lines[0]
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
    assert_refused(root, DDP, checkpoint_in(root / "configured"), "another kind", **plateau)


def damaged(root, run, pattern, is_cut):
    def damage(checkpoint):
        shutil.rmtree(copy, ignore_errors=True)
        for path in list(shutil.copytree(checkpoint, copy).rglob(pattern)):
            os.truncate(path, path.stat().st_size // 2) if is_cut else path.unlink()

    copy = root / "damaged"
    on_first_rank(damage, saved(root, run))
    return copy


def damage_is_named_on_all_ranks(root):
    for before, after, pattern, is_cut, cause in (
        (DDP, DDP, "model.safetensors", True, "model.safetensors is cut short"),
        (DDP, DDP, "scheduler.pt", True, "scheduler.pt is cut short"),
        (DDP, DDP, "rng_state_1.pth", True, "rng_state_1.pth is cut short"),
        (DDP, ZERO2, "scheduler.pt", True, "scheduler.pt: it is cut short"),
        (DDP, FSDP2, "optimizer.pt", False, "no optimizer's state"),
        (DDP, ZERO2, "optimizer.pt", False, "no optimizer's state"),
        (FSDP2, FSDP2, "optimizer.bin", True, "optimizer.bin is cut short"),
        (FSDP2, FSDP2, "pytorch_model_fsdp.bin", True, "fsdp.bin is cut short"),
        (ZERO2, ZERO2, "*rank_1*", True, "rank_1.* is cut short"),
        (ZERO2, ZERO2, "*rank_1*", False, "optim_states.pt of rank 1"),
        (ZERO2, ZERO3, "*optim_states.pt", False, "optim_states.pt of rank 0"),
    ):
        checkpoint = damaged(root, before, pattern, is_cut)
        with script(enabled=True), pytest.raises(paraminit.WeightsError, match=cause):
            train(trainer_for(after, root / "base", root / "unused"), checkpoint)


def a_zero_save_without_latest_resumes_if_it_is_the_only_one(root):
    checkpoint = saved(root := apart(root, "no-latest"), ZERO2)
    on_first_rank((checkpoint / "latest").unlink)
    for after in (DDP, ZERO2, ZERO3):
        sweep.resume(ZERO2, after, root)
    on_first_rank(shutil.copytree, checkpoint / "global_step2", checkpoint / "global_step1")
    with script(enabled=True), pytest.raises(paraminit.WeightsError, match="no file latest"):
        train(trainer_for(DDP, root / "base", root / "unused"), checkpoint)


CASES = [
    (converted_weights_are_restored_under_ddp,),
    (weights_that_are_not_converted_are_left_to_stock,),
    (nested_adapters_move,),
    (adapters_move, resized, DDP, (FSDP1, FSDP2)),
    (lora_plus_moves, DDP, ZERO2),
    (lora_plus_moves, ZERO2, DDP),
    (a_scheduler_s_rates_follow_the_parameters,),
    (a_position_goes_on_under_the_other_kind_of_scheduler,),
    (damage_is_named_on_all_ranks,),
    (a_zero_save_without_latest_resumes_if_it_is_the_only_one,),
    *(
        (a_full_fsdp_checkpoint_is_read_by_region_with_the_stock_result, Run(*run))
        # Not LoRA under FSDP1, where the stock code leaves the adapter as it was built.
        for run in (("fsdp1",), ("fsdp1", "bf16"), ("fsdp2", "bf16"), ("fsdp2", "fp32", True))
    ),
    (a_setting_that_only_stock_restores_leaves_the_optimizer_to_stock,),
    *((a_subclass_s_steps_run, Run(engine, "bf16")) for engine in ("ddp", "fsdp1", "zero2")),
    (a_subclass_may_start_a_new_optimizer,),
    (a_deleted_zero_save_leaves_the_weights_to_stock_with_a_warning,),
    *((adapters_move, adapt, DDP, (ZERO3, FSDP2)) for adapt in (named, prompted, with_reference)),
    *((adapters_move, adapt, ZERO2, (DDP,)) for adapt in (named, prompted, with_reference)),
    *((adapters_move, adapt, FSDP2, (ZERO2,)) for adapt in (named, with_reference)),
    (adapters_move, with_own_reference, ZERO3, (DDP, ZERO2)),
    (without_the_scheduler_s_file_the_optimizer_is_new_as_in_stock,),
    (fsdp1_s_sharded_state_is_restored_also_after_the_stock_loader,),
    (adapters_move, named, FSDP1, (DDP, FSDP2)),
    (the_best_model_may_be_of_the_earlier_job, ZERO3, DDP),
    (the_best_model_may_be_of_the_earlier_job, DDP, ZERO3),
    (the_best_model_may_be_of_the_earlier_job, ZERO2, FSDP2),
    (the_best_model_may_be_of_the_earlier_job, FSDP1, FSDP1),
    (the_loss_scale_moves_between_deepspeed_and_a_grad_scaler,),
    (deepspeed_s_scheduler_goes_on_under_trainer_s,),
    *((another_global_batch_is_told_of_once, run) for run in (DDP, Run("fsdp2-sharded"))),
    (another_job_is_refused_before_anything_changes,),
    (a_failure_on_one_rank_stops_all_and_changes_nothing,),
]
BY_NAME = {
    "-".join(getattr(each, "__name__", str(each)) for each in case[:3]): case for case in CASES
}


def cases(root, names):
    return {name: functools.partial(*BY_NAME[name], root) for name in names}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Of the cases that were selected."""
    save_llama((root := tmp_path_factory.mktemp("trainer")) / "base")
    items = (item for item in request.session.items if getattr(item, "function", 0) is test_case)
    names = [item.callspec.params["name"] for item in items]
    return run_cases(2, cases, root, names, run=sweep.on_gpus)


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_case(name, outcomes):
    assert outcomes[name] is None, outcomes[name]
