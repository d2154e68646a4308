"""The functions of other libraries that `enable()` wraps. saving_targets.py has more.

tests/compat/test_targets.py checks each one.
"""

import importlib.util
import re
import sys
from typing import Any, NamedTuple

import torch


class PatchPoint(NamedTuple):
    """A function or a method, and the names of the parameters that its wrapper relies on."""

    module: str
    name: str
    parameters: tuple[str, ...] = ()
    in_blocks: bool = False
    """Whether the wrapper also runs inside an `InitContext`."""
    since: tuple[int, ...] = ()
    """The first release of the library that needs the wrapper."""
    only_with: str | None = None
    """Another library that must be installed for the target to exist."""

    @property
    def is_needed(self) -> bool:
        """Whether the imported release of the library needs the wrapper."""
        if self.only_with is not None and importlib.util.find_spec(self.only_with) is None:
            return False
        version = getattr(sys.modules[self.library], "__version__", "")
        numbers = tuple(map(int, re.findall(r"\d+", version)))
        return not numbers or numbers >= self.since

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def home(self) -> str:
        """The library's name. For Lightning, that is `lightning.pytorch` or `lightning.fabric`."""
        parts = 2 if self.library == "lightning" else 1
        return ".".join(self.module.split(".")[:parts])

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


FSDP2_SHARD_UNIT = PatchPoint(
    "torch.distributed.fsdp._fully_shard._fully_shard", "_init_param_group", ("params", "modules")
)
FSDP1 = PatchPoint(
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "FullyShardedDataParallel.__init__",
    ("module", "device_id", "sync_module_states"),
)
DDP = PatchPoint(
    "torch.nn.parallel.distributed",
    "DistributedDataParallel.__init__",
    ("module", "process_group", "init_sync"),
)
DDP_BROADCAST = PatchPoint(
    "torch.nn.parallel.distributed",
    "_sync_module_states",
    ("module", "params_and_buffers_to_ignore"),
)
DATA_PARALLEL = PatchPoint("torch.nn.parallel.data_parallel", "DataParallel.__init__", ("module",))

DEEPSPEED_ENGINE = PatchPoint(
    "deepspeed.runtime.engine", "DeepSpeedEngine.__init__", ("model", "config", "mpu")
)
DEEPSPEED_LOAD = PatchPoint(
    "deepspeed.runtime.engine",
    "DeepSpeedEngine.load_checkpoint",
    ("load_dir", "tag", "load_module_strict", "load_module_only", "custom_load_fn"),
)
DEEPSPEED_BROADCAST = PatchPoint("deepspeed.runtime.engine", "DeepSpeedEngine._broadcast_model")
GATHERED_PARAMETERS = PatchPoint(
    "deepspeed.runtime.zero.partition_parameters",
    "GatheredParameters.__init__",
    ("params", "enabled"),
)
END_OF_GATHERING = PatchPoint(
    "deepspeed.runtime.zero.partition_parameters", "GatheredParameters.__exit__"
)

_MODELING = "transformers.modeling_utils"
FROM_PRETRAINED = PatchPoint(_MODELING, "PreTrainedModel.from_pretrained")
FROM_CONFIG = PatchPoint(_MODELING, "PreTrainedModel._from_config")
ONLY_RANK_0_LOADS = PatchPoint(_MODELING, "is_fsdp_enabled", in_blocks=True)
RESIZE = PatchPoint(_MODELING, "PreTrainedModel.resize_token_embeddings")
LOAD_OWN_ADAPTER = PatchPoint(
    "transformers.integrations.peft", "PeftAdapterMixin.load_adapter", in_blocks=True
)
SAVE_PRETRAINED = PatchPoint(_MODELING, "PreTrainedModel.save_pretrained")
TRAINER_PREPARE = PatchPoint(
    "transformers.trainer",
    "Trainer._prepare_for_training",
    ("train_dataloader", "resume_from_checkpoint"),
)
_TRAINER = "transformers.trainer"
TRAINER_TRAIN = PatchPoint(_TRAINER, "Trainer.train")
TRAINER_LOAD = PatchPoint(
    _TRAINER, "Trainer._load_from_checkpoint", ("resume_from_checkpoint", "model")
)
TRAINER_LOAD_OPTIMIZER = PatchPoint(
    _TRAINER, "Trainer._load_optimizer_and_scheduler", ("checkpoint",)
)
TRAINER_LOAD_SCALER = PatchPoint(_TRAINER, "Trainer._load_scaler", ("checkpoint",))
# If a subclass overrides none of these methods, `train` is certain to load both the weights and the
# optimizer.
TRAINER_RESUME_METHODS = (
    "_inner_training_loop",
    "_prepare_for_training",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
)
TRAINER_LOAD_BEST = PatchPoint(_TRAINER, "Trainer._load_best_model")
TRAINER_LOAD_DEEPSPEED = PatchPoint(
    _TRAINER,
    "deepspeed_load_checkpoint",
    ("deepspeed_engine", "checkpoint_path", "load_module_strict"),
)

DIFFUSERS_FROM_PRETRAINED = PatchPoint(
    "diffusers.models.modeling_utils", "ModelMixin.from_pretrained"
)
DIFFUSERS_FROM_CONFIG = PatchPoint("diffusers.configuration_utils", "ConfigMixin.from_config")
DIFFUSERS_SAVE_PRETRAINED = PatchPoint(
    "diffusers.models.modeling_utils", "ModelMixin.save_pretrained"
)

INJECT_ADAPTER = PatchPoint("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", ("model",))
LOAD_ADAPTER = PatchPoint("peft.peft_model", "PeftModel.load_adapter", in_blocks=True)
MERGE_ADAPTER = PatchPoint("peft.tuners.tuners_utils", "BaseTuner.merge_and_unload")
COPY_MODULE_TO_SAVE = PatchPoint("peft.utils.other", "ModulesToSaveWrapper.update")

PREPARE = PatchPoint("accelerate.accelerator", "Accelerator.prepare")
PREPARE_MODEL = PatchPoint("accelerate.accelerator", "Accelerator.prepare_model", ("model",))
LOAD_STATE = PatchPoint("accelerate.accelerator", "Accelerator.load_state", ("input_dir",))
LOAD_PLAIN_STATE = PatchPoint(
    "accelerate.accelerator",
    "load_accelerator_state",
    ("input_dir", "models", "optimizers", "schedulers", "scaler"),
)
# `Accelerator` and `Trainer` each import these two functions by name, so both copies are wrapped.
LOAD_FSDP_MODEL, LOAD_FSDP_OPTIMIZER = (
    [
        PatchPoint(
            module, name, ("accelerator", "model", "input_dir", *more), only_with="accelerate"
        )
        for module in ("accelerate.accelerator", _TRAINER)
    ]
    for name, more in (
        ("load_fsdp_model", ("model_index", "adapter_only")),
        ("load_fsdp_optimizer", ("optimizer", "optimizer_index")),
    )
)
# Earlier releases of Accelerate lack this function, and call `data_ptr()` directly. See
# `hf.only_compares_addresses`.
PARAMETER_ID = PatchPoint("accelerate.accelerator", "_get_parameter_id", since=(1, 16))


def _in_trainer(module: str, name: str) -> list[PatchPoint]:
    """Return a target for each of the two package names of Lightning's Trainer."""
    return [
        PatchPoint(f"{top}.{module}", name) for top in ("lightning.pytorch", "pytorch_lightning")
    ]


def _in_fabric(module: str, name: str) -> list[PatchPoint]:
    return [PatchPoint(f"{top}.{module}", name) for top in ("lightning.fabric", "lightning_fabric")]


_LAUNCHER = "strategies.launchers.subprocess_script"
LIGHTNING_SETUP = _in_trainer("strategies.model_parallel", "ModelParallelStrategy.setup")
FABRIC_SETUP = _in_fabric("strategies.model_parallel", "ModelParallelStrategy.setup_module")
LIGHTNING_SYNC = _in_trainer("strategies.ddp", "_sync_module_states")
LIGHTNING_COMMANDS = [
    target
    for name in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")
    for target in (*_in_trainer(_LAUNCHER, name), *_in_fabric(_LAUNCHER, name))
]


def has_dispatch_mode() -> bool:
    """Return whether a dispatch mode, such as `FakeTensorMode`, is active on this thread."""
    return torch._C._len_torch_dispatch_stack() > 0


def fsdp1_has_sent(buffer: torch.Tensor) -> bool:
    """Return whether FSDP1 has broadcast `buffer`, as it does with the first unit that has it."""
    return getattr(buffer, "_fsdp_synced", False)


def mark_as_sent_by_fsdp1(buffer: Any) -> None:
    buffer._fsdp_synced = True


# The functions that read a model's or an adapter's config. The first parameter that each target
# lists is the folder.
CACHED_FILES = PatchPoint("transformers.utils.hub", "cached_files", ("path_or_repo_id",))
CONFIG_READERS = (
    CACHED_FILES,
    PatchPoint(
        "diffusers.configuration_utils",
        "ConfigMixin.load_config",
        ("pretrained_model_name_or_path",),
    ),
    PatchPoint(
        "peft.config", "PeftConfigMixin.from_pretrained", ("pretrained_model_name_or_path",)
    ),
    PatchPoint("peft.config", "PeftConfigMixin._get_peft_type", ("model_id",)),
)
