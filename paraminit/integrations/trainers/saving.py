"""Under `enable()`, trainers write the files that they always write, without gathering.

The stock code runs, and decides every name and key. `gathering.py` gives that code placeholders
where it would gather, and `writers.py` streams the placeholders into the files. This file decides
which calls are treated in that way.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from paraminit import engines
from paraminit._compat import saving_targets, targets, zero
from paraminit._compat.frames import script_depth
from paraminit._compat.saving_targets import is_defined_in
from paraminit.integrations.trainers import gathering, handover, writers
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.integrations.trainers.zero3 import emulation
from paraminit.introspection import is_instance
from paraminit.managed.laziness import is_lazy
from paraminit.ranks import launcher
from paraminit.ranks.dtensor import is_dtensor
from paraminit.saving.attendance import all_ranks_arrive

# How long a rank waits for the others, in a call that the stock code lets it make alone.
MEETING_SECONDS = 60.0


@around(targets.SAVE_PRETRAINED, targets.DIFFUSERS_SAVE_PRETRAINED)
def _save_pretrained(stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Streams a lazy model into its files, and leaves it lazy."""
    if not is_lazy(model):
        return stock(model, *args, **kwargs)
    if any(map(is_dtensor, model.parameters())):
        handover.fill_whole(model, "save_pretrained() needs its values")
        return stock(model, *args, **kwargs)
    with emulation.exporting(model), writers.streamed(launcher.default_threads()):
        return stock(model, *args, **kwargs)


@around(saving_targets.TRAINER_SAVE_MODEL, optional=True)
def _trainer_save_model(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Streams the model to rank 0's files, also where the settings would leave it unsaved."""
    call = named(stock, *args, **kwargs)
    trainer, is_internal = call.arguments["self"], call.arguments["_internal_call"]
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if not (is_sharded and is_defined_in(stock, saving_targets.TRAINER_SAVE_MODEL)):
        return stock(*args, **kwargs)
    # A push to the Hub saves again, so it is switched off here and done at the end.
    call.arguments["_internal_call"] = True
    save = functools.partial(stock, *call.args, **call.kwargs)
    folder = call.arguments["output_dir"] or trainer.args.output_dir
    has_one_writer = _has_one_writer(trainer.accelerator, trainer.args.save_on_each_node)
    can_stream = has_one_writer and saving_targets.saves_with_stock_code(trainer)

    def save_streamed() -> None:
        with gathering.served(trainer.model) if can_stream else contextlib.nullcontext():
            save()

    save_streamed()
    if (
        not is_internal
        and (writing := _settings_that_write_the_model(trainer))
        and _all_ranks_save(folder)
    ):
        with writing:
            save_streamed()
    if trainer.args.push_to_hub and not is_internal:
        trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)


def _settings_that_write_the_model(trainer: Any) -> contextlib.AbstractContextManager[None] | None:
    """Return a context manager that overrides the settings that keep `save_model` from writing.

    Return None if no override is needed.
    """
    if trainer.is_deepspeed_enabled:
        is_adapter = is_instance(trainer.model, "peft.peft_model", "PeftModel")
        is_unsaved = _lacks_gather_flag(trainer.deepspeed) and not is_adapter
        return _with_gather_flag(trainer.deepspeed) if is_unsaved else None
    plugin = trainer.accelerator.state.fsdp_plugin
    if "FULL_STATE_DICT" in str(plugin.state_dict_type):
        return None
    return _overridden(plugin, "state_dict_type", type(plugin.state_dict_type).FULL_STATE_DICT)


@around(saving_targets.SAVE_MODEL, optional=True)
def _accelerator_save_model(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Streams the model to rank 0's files, also under ZeRO-3 without its gather flag."""
    arguments = named(stock, *args, **kwargs).arguments
    accelerator, model = arguments["self"], arguments["model"]
    with contextlib.ExitStack() as stack:
        if _lacks_gather_flag(model) and _all_ranks_save(arguments["save_directory"]):
            stack.enter_context(_with_gather_flag(model))
        methods = stock, accelerator.save
        if all(is_defined_in(method, saving_targets.SAVE_MODEL) for method in methods):
            if _has_one_writer(accelerator, accelerator.project_configuration.save_on_each_node):
                stack.enter_context(gathering.served(model))
        stock(*args, **kwargs)


@around(
    saving_targets.SAVE_FSDP_MODEL,
    saving_targets.SAVE_FSDP_OPTIMIZER,
    optional=True,
    imported_by_name=True,
)
def _save_fsdp_state(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Streams a full state dict to rank 0's file."""
    arguments = named(stock, *args, **kwargs).arguments
    is_full = "FULL_STATE_DICT" in str(arguments["fsdp_plugin"].state_dict_type)
    can_stream = is_full and is_defined_in(stock, saving_targets.SAVE_FSDP_MODEL)
    with gathering.served(arguments["model"]) if can_stream else contextlib.nullcontext():
        stock(*args, **kwargs)


def _has_one_writer(accelerator: Any, on_each_node: bool) -> bool:
    """Return whether the stock `get_state_dict` runs, and only rank 0 gets a model to write.

    Hybrid FSDP1 gathers once per replica, so with `on_each_node` several ranks may write.
    """
    is_fsdp1 = accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2
    is_stock = is_defined_in(accelerator.get_state_dict, saving_targets.SAVE_MODEL)
    return is_stock and not (is_fsdp1 and on_each_node)


def _lacks_gather_flag(engine: Any) -> bool:
    """Return whether `engine` uses ZeRO-3, and needs only its gather flag to save the model.

    The flag is `stage3_gather_16bit_weights_on_model_save`.
    """
    if not engines.named("deepspeed").is_wrapper(engine):
        return False
    if zero.has_own_model_parallelism(engine):
        # DeepSpeed's gather refuses AutoEP's experts, and keeps only rank 0's part under `mpu=`.
        return False
    is_partitioned = engine.zero_optimization_partition_weights()
    return is_partitioned and not engine.zero_gather_16bit_weights_on_model_save()


def _with_gather_flag(engine: Any) -> contextlib.AbstractContextManager[None]:
    return _overridden(engine, "zero_gather_16bit_weights_on_model_save", lambda: True)


def _all_ranks_save(folder: str | os.PathLike[str]) -> bool:
    """Wait for all ranks to reach this save. Warn and return False if some rank does not."""
    if all_ranks_arrive(os.path.basename(os.path.normpath(folder)), MEETING_SECONDS):
        return True
    warnings.warn(
        f"The model was not written to {folder}, because not every rank called save_model within "
        f"{MEETING_SECONDS:.0f} s. Each rank holds a part of it, so call it on all of them.",
        stacklevel=script_depth(),
    )
    return False


@contextlib.contextmanager
def _overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Override an attribute of the instance `owner` inside the `with` block."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)
