"""A small Llama with AdamW under each engine, and its state as each engine's own code shows it."""

import json
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import paraminit
from tests.engines.jobs import llama
from tests.zero import quick_deepspeed, zero_config

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ZERO = {
    "zero0": (0, {}),
    "zero1": (1, {}),
    "zero2": (2, {}),
    "zero2-offload": (2, OFFLOAD),
    "zero3": (3, {"sub_group_size": 2000, "stage3_param_persistence_threshold": 100}),
    "zero3-offload": (3, OFFLOAD | {"offload_param": {"device": "cpu"}}),
}
ENGINES = ("ddp", "fsdp1", "fsdp1-flat", "fsdp2", "fsdp2-tp", *ZERO)
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
SAVED_AT, STEPS = 2, 4


class Run(NamedTuple):
    engine: str
    precision: str = "fp32"
    lora: bool = False

    def __str__(self):
        return f"{self.engine}-{self.precision}{'-lora' * self.lora}"


def build(lora):
    model = llama()
    if not lora:
        return model
    import peft

    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def two_groups(model):
    """As `Trainer` makes them. Split layers and whole ones cannot share a kernel call."""
    groups = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            key = "norm" in name, getattr(parameter, "device_mesh", None)
            groups.setdefault(key, []).append(parameter)
    ordered = sorted(groups.items(), key=lambda item: item[0][0])
    return [{"params": parameters} for _, parameters in ordered]


class Running:
    """A model and its optimizer under the engine of `run`. With `is_new`, they were resumed."""

    def __init__(self, run, model, optimizer, is_new):
        self.run, self.is_zero, self._is_new = run, run.engine in ZERO, is_new
        self.model, self.optimizer = model, optimizer

    def _whole_state_dicts(self):
        options = StateDictOptions(full_state_dict=True)
        return get_state_dict(self.model, self.optimizer, options=options)

    def state(self):
        """By name: the weight that the optimizer steps, its moments and its step."""
        found = self._state_under_deepspeed() if self.is_zero else self._state_under_torch()
        return {
            name: {
                key: torch.as_tensor(value).detach().cpu().clone() for key, value in each.items()
            }
            for name, each in found.items()
        }

    def _state_under_torch(self):
        model, optimizer = self._whole_state_dicts()
        return {name: {**each, "master": model[name]} for name, each in optimizer["state"].items()}

    def _state_under_deepspeed(self):
        utils, inner, found = quick_deepspeed().utils, self.model.basic_optimizer, {}
        trained = {p: name for name, p in self.model.module.named_parameters() if p.requires_grad}
        if self.run.engine == "zero0":
            stepped = [p for group in inner.param_groups for p in group["params"]]
            halves = [p for group in getattr(self.optimizer, "fp16_groups", ()) for p in group]
            pairs = zip(halves or stepped, stepped, strict=True)
            return {trained[p]: {**inner.state[own], "master": own} for p, own in pairs}
        if not self._is_new and not self.run.engine.startswith("zero3"):
            # DeepSpeed links its getters before the second group has any state.
            self.optimizer._hp_optimizer_states_linked = False
            self.optimizer._lazy_init_hp_params_optimizer_state()
        (step,) = {float(each["step"]) for each in inner.state.values()}
        for parameter, name in trained.items():
            found[name] = {"step": step, "master": utils.safe_get_full_fp32_param(parameter)}
            for key in ("exp_avg", "exp_avg_sq"):
                found[name][key] = utils.safe_get_full_optimizer_state(parameter, key)
        return found


class Job(Running):
    """With `is_new`, all that a resume must restore is different: weights and settings."""

    def __init__(self, run, is_new=False):
        super().__init__(run, None, None, is_new)
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.manual_seed(0)
        with paraminit.InitContext(lazy=True):
            model = build(run.lora)
            for parameter in model.parameters() if is_new else ():
                if parameter.requires_grad:
                    torch.nn.init.normal_(parameter)
        lr = 0.5 if is_new else 0.01
        if not self.is_zero:
            self.model = self._under_torch(model)
            self.optimizer = torch.optim.AdamW(two_groups(self.model), lr=lr)
            return
        deepspeed, (stage, options) = quick_deepspeed(), ZERO[run.engine]
        precision = DTYPES[run.precision] and run.precision
        config = zero_config(stage, precision, **options)
        paraminit.materialize(model, deepspeed=config)
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=model, config=config, optimizer=torch.optim.AdamW(two_groups(model), lr=lr)
        )

    def _under_torch(self, model):
        engine, dtype = self.run.engine, DTYPES[self.run.precision]
        if engine.startswith("fsdp1"):
            paraminit.materialize(model)
            # A flat parameter is trained or frozen as a whole, as in PEFT's policy.
            adapters = [m for name, m in model.named_modules() if name.endswith(".default")]
            units = {type(model.get_decoder().layers[0])}
            policy = ModuleWrapPolicy(units)
            if self.run.lora:
                policy = lambda module, recurse, **_: recurse or module in adapters  # noqa: E731
            return FullyShardedDataParallel(
                model,
                auto_wrap_policy=policy,
                device_id=self.device,
                mixed_precision=MixedPrecision(dtype, torch.float32, cast_forward_inputs=True),
                use_orig_params=engine == "fsdp1",
            )
        sharding = {"engine": engine.removesuffix("-tp")}
        if engine == "fsdp2-tp":
            sharding["tensor_parallel"] = 2
        if dtype and engine != "ddp":
            sharding["param_dtype"] = str(dtype).removeprefix("torch.")
        return paraminit.prepare(model, {"sharding": sharding})

    def train(self, steps):
        """The losses of the whole batch."""
        split = 2 if self.run.engine == "fsdp2-tp" else 1
        rank, ranks, losses = dist.get_rank() // split, dist.get_world_size() // split, []
        dtype = DTYPES[self.run.precision] if self.run.engine == "ddp" else None
        for step in steps:
            tokens = torch.randint(67, (12, 8), generator=torch.Generator().manual_seed(step))
            tokens = tokens.chunk(ranks)[rank].to(self.device)
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                loss = self.model(tokens, labels=tokens).loss
            if self.is_zero:
                self.model.backward(loss)
                self.model.step()
            else:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            dist.all_reduce(total := loss.detach().float().clone())
            losses.append(total.item() / dist.get_world_size())
        return losses

    def save(self, folder, how):
        """Other than "ours", these are the files that `Trainer` leaves."""
        if how == "ours":
            paraminit.save(self.model, folder, optimizer=self.optimizer, max_shard_size="40KB")
        elif self.is_zero:
            self.model.save_checkpoint(folder, exclude_frozen_parameters=self.run.lora)
        elif self.run.engine == "ddp":
            if dist.get_rank() == 0:
                self.model.module.save_pretrained(folder)
                torch.save(self.optimizer.state_dict(), folder / "optimizer.pt")
        elif how == "sharded":
            model, optimizer = get_state_dict(self.model, self.optimizer)
            dcp.save({"model": model}, checkpoint_id=folder / "pytorch_model_fsdp_0")
            dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "optimizer_0")
        else:
            model, optimizer = self._whole_state_dicts()
            if dist.get_rank() == 0:
                folder.mkdir(parents=True)
                torch.save(model, folder / "pytorch_model_fsdp.bin")
                torch.save(optimizer, folder / "optimizer.bin")
        if how != "ours" and dist.get_rank() == 0:
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": SAVED_AT}))
        dist.barrier()


def assert_same_state(found, expected):
    assert found.keys() == expected.keys() and expected
    for name, state in expected.items():
        assert found[name].keys() == state.keys() == {"step", "master", "exp_avg", "exp_avg_sq"}
        for key, value in state.items():
            assert found[name][key].dtype == value.dtype, (name, key)
            assert torch.equal(found[name][key], value), (name, key)
