"""Work out which tensors and configs each library's `save_pretrained` would write."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import bnb, hf, hf_saving
from paraminit._compat.torch_module import buffers_of, parameters_of
from paraminit.introspection import is_instance
from paraminit.ranks.peers import Peers
from paraminit.saving import four_bit
from paraminit.saving.adapter_layers import check_has_layers
from paraminit.saving.local_tensors import LocalStoredWeight
from paraminit.saving.stages import PipelineStage, Tied

StateDict = dict[str, torch.Tensor]
# PEFT reads one file, and no index.
ADAPTER = "adapter_model"
_TUNER_LAYER = "peft.tuners.tuners_utils", "BaseTunerLayer"


class Contents(NamedTuple):
    """Everything that one save writes into its folder."""

    weights: dict[str, StateDict]
    """The state dicts, by the path of their file without `.safetensors`."""
    write_configs: Callable[[Path], None] = lambda folder: None
    metadata: dict[str, int] | None = None
    """The metadata for the index file."""
    stored: Sequence[LocalStoredWeight] = ()
    """The weights in low-precision storage that `weights` read from."""
    header: Mapping[str, str] | None = None
    """More metadata for the header of each weights file."""
    outdated: Callable[[Path], Collection[str]] = lambda folder: ()
    """Returns other files to remove with the old weights. It is called with the folder locked."""
    stage: PipelineStage = PipelineStage()
    complete: Callable[[Peers], "Contents"] | None = None
    """Returns these contents plus the configs that need every rank. All ranks must call it."""
    adapters: Mapping[str, str] = {}
    """The adapter's name for each stem of `weights`. Some rank must have a tensor for each."""


def contents_of(model: Any) -> Contents:
    """Return what the model's library would save.

    `model` must be a stand-in, because its attributes may be replaced.
    """
    if is_instance(model, "peft.peft_model", "PeftModel"):
        folders = {name: "" if name == "default" else f"{name}/" for name in model.peft_config}
        return _adapters(model, model.get_base_model(), folders, "")
    if is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        if hf_saving.has_adapters(model):
            if len(active := _active_adapters(model)) > 1:
                raise ValueError(f"The adapters {active} are active. Choose one with set_adapter.")
            return _adapters(model, model, {active[0]: ""}, "base_model.model.")
        if _is_in_4_bits(model):
            hf_saving.forget_4_bit_loading(model)
        else:
            _check_not_quantized(model)
        return _transformers(model, _whole_state(model))
    if is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        _check_not_quantized(model)
        if not hasattr(model, "save_config"):
            raise ValueError(f"{type(model).__name__} holds several models. Save each of them.")
        return Contents({"diffusion_pytorch_model": _whole_state(model)}, model.save_config)
    return Contents({"model": _whole_state(model)})


def _active_adapters(model: Any) -> list[str]:
    """Return the active adapters' names, or all names if the model has no adapter layer.

    transformers asks an adapter layer for these names, and a pipeline stage may have no such layer.
    """
    has_layers = any(is_instance(module, *_TUNER_LAYER) for module in model.modules())
    return model.active_adapters() if has_layers else list(model.peft_config)


def _whole_state(model: nn.Module) -> StateDict:
    """Return the model's state dict, including the scales of its 4-bit layers."""
    four_bit.add_scales(four_bit.layers_in(model))
    return model.state_dict()


def _is_in_4_bits(model: nn.Module) -> bool:
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    return config is not None and bnb.asks_for_4_bits(config)


def _check_not_quantized(model: nn.Module) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            f"{type(model).__name__} is quantized, and only its quantizer knows how to store it. "
            "Use save_pretrained, or dequantize it first."
        )


def _transformers(model: Any, state: StateDict) -> Contents:
    """Return the contents for a transformers model: each tie once, under the published names."""
    # transformers finds ties by address, so each storage is represented by a real tensor of one
    # element.
    storages = functools.cache(lambda _: torch.empty(1, device="cpu"))
    proxies = {key: storages(_memory_of(tensor)) for key, tensor in state.items()}
    state = {key: state[key] for key in hf_saving.keys_to_save(model, proxies)}
    tied = {
        published: Tied(source, key == source)
        for key, source in hf.sources_of_ties(model).items()
        if key in state
        for published in hf_saving.as_published(model, {key: state[key]})
    }
    state = hf_saving.as_published(model, state)

    def write_configs(folder: Path) -> None:
        for name in {"config", "generation_config"} & set(vars(model)):
            vars(model)[name] = copy.deepcopy(vars(model)[name])  # save_pretrained edits them
        # With these two attributes, `save_pretrained` would wait for the other ranks, and would
        # ignore the empty state dict.
        vars(model.config).pop("distributed_config", None)
        vars(model).pop("hf_quantizer", None)
        # Under `enable()`, `save_pretrained` would fill a lazy model, so the placeholders are
        # replaced with empty meta tensors.
        for module in model.modules():
            tables: tuple[Any, ...] = parameters_of(module), buffers_of(module)
            for table in tables:
                for key in [key for key, tensor in table.items() if tape.is_pending(tensor)]:
                    table[key] = torch.empty(0, dtype=table[key].dtype, device="meta")
        model.save_pretrained(folder, state_dict={}, save_original_format=False)

    packed = four_bit.uncounted(model)
    sizes = {
        name: parameter.numel() + packed.get(name, 0)
        for name, parameter in model.named_parameters()
    }
    stage = PipelineStage(model.config.to_json_string(), sizes, tied)
    metadata = {"total_parameters": model.num_parameters() + sum(packed.values())}
    return Contents({"model": state}, write_configs, metadata, stage=stage)


def _memory_of(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors that are tied."""
    if not tape.is_pending(tensor):
        return id(tensor)
    return tape.storage_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


def _adapters(model: Any, base: nn.Module, folders: dict[str, str], prefix: str) -> Contents:
    """Return the contents for PEFT adapters. `folders` gives each adapter's subfolder."""
    from peft import get_peft_model_state_dict

    for name in folders:
        check_has_layers(model, base, name)

    def by_file(state: StateDict) -> dict[str, StateDict]:
        return {
            folder + ADAPTER: {
                prefix + key: tensor
                for key, tensor in get_peft_model_state_dict(model, state, name).items()
            }
            for name, folder in folders.items()
        }

    weights = by_file(model.state_dict())
    # PEFT also saves some layers whole, such as a head. Only those need their scales.
    saved = {_memory_of(tensor) for state in weights.values() for tensor in state.values()}
    layers = four_bit.layers_in(model).items()
    if whole := {name: layer for name, layer in layers if _memory_of(layer.weight) in saved}:
        four_bit.add_scales(whole)
        weights = by_file(model.state_dict())

    def write_configs(root: Path) -> None:
        for name, folder in folders.items():
            hf_saving.save_adapter_config(model, name, root / folder)

    adapters = {folder + ADAPTER: name for name, folder in folders.items()}
    return Contents(weights, write_configs, adapters=adapters)
