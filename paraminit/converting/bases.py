"""Find the base model's weights that a LoRA run has changed, for example by unfreezing norms.

A state dict does not say what was frozen, so its values are compared with the base model's. Tensors
that differ stay in the adapter's file, because PEFT loads whatever it finds there under the model's
names.
"""

import contextlib

import torch

from paraminit import tape
from paraminit.context.context import InitContext
from paraminit.converting import adapters, configs, homes, models
from paraminit.converting.filling import Unfilled, fill
from paraminit.converting.report import ConversionReport
from paraminit.converting.sources import Opened, Tensors, open_source
from paraminit.converting.ties import are_equal, parted, tensor_of
from paraminit.errors import WeightsError
from paraminit.loading.adapters import name_in_base
from paraminit.loading.entries import find_entries
from paraminit.weights.checkpoint import load_error
from paraminit.weights.folders import CONFIG, read_json


def not_in_base(
    run: Opened,
    of_base: Tensors,
    base: str | None,
    trust_remote_code: bool,
    report: ConversionReport,
) -> Tensors:
    """Return the run's tensors in `of_base` whose values differ from the checkpoint `base`.

    If `base` cannot be opened, return all tensors that are in use.
    """
    in_use = {key: source for key, source in of_base.items() if adapters.is_in_use(key, source)}
    if not in_use:
        return {}
    with InitContext("cpu", lazy=True):
        try:
            originals = _tensors_of(base, trust_remote_code)
        except (OSError, ValueError, WeightsError) as error:
            report.add(
                f"Kept in the adapter, as they could not be compared with the base model ({error}) "
                "To keep only what the run has changed, name that with --model. The tensors",
                in_use,
            )
            return in_use
        _check_still_tied(run, originals, base)
        changed = {
            key: source
            for key, source in in_use.items()
            if not _is_copy_of(
                originals.get(name_in_base(key.removeprefix(adapters.PREFIX))),
                tape.from_source(source),
            )
        }
    report.add(f"Kept in the adapter, as {base} does not have the same values", changed)
    return changed


def _check_still_tied(run: Opened, originals: dict[str, torch.Tensor], base: str | None) -> None:
    """Raise if the run has untied two weights. PEFT would load both into one tensor."""
    # PEFT gives a module that the adapter trains whole a tensor of its own.
    of_run = adapters.under_one_prefix(run).items()
    tensors = ((key, source) for key, source in of_run if ".modules_to_save." not in key)
    saved = {
        name_in_base(key.removeprefix(adapters.PREFIX)): source
        for key, source in tensors
        if adapters.is_in_use(key, source)
    }
    for first, second in parted(originals, saved):
        raise load_error(
            run.label,
            f"it has different values for {first} and {second}, which {base} ties, so PEFT could "
            "not load it as an adapter. Merge it into its base model, with --adapter.",
        )


def _tensors_of(base: str | None, trust_remote_code: bool) -> dict[str, torch.Tensor]:
    """Return the base checkpoint's tensors, by every name that a run may have for them.

    Those are the saved keys, and the names in a model, where experts may be fused. A model's names
    are given with and without its base prefix, since the run may have any head or none.
    """
    if not base:
        raise ValueError("The adapter's config names none.")
    saved = open_source(base, {}, None, ConversionReport()).tensors
    tensors: dict[str, torch.Tensor] = {
        key: tape.from_source(value) for key, value in saved.items()
    }
    if not (path := homes.folder_of(base, [CONFIG]) / CONFIG).is_file():
        return tensors
    with contextlib.suppress(models.UnknownModel):
        config = configs.without_quantization(read_json(path))
        model = models.builder(config, path, trust_remote_code, may_guess=True)()
        entries = find_entries(fill(model, base, saved, None).model)
        tensors |= {name: tensor_of(entry) for name, entry in entries.items()}
        prefix = f"{model.base_model_prefix}."
        bare = {name.removeprefix(prefix): value for name, value in tensors.items()}
        tensors = bare | {prefix + name: value for name, value in bare.items()} | tensors
    return {name: value for name, value in tensors.items() if not Unfilled.behind(value)}


def _is_copy_of(original: torch.Tensor | None, saved: torch.Tensor) -> bool:
    """Return whether `saved` equals `original`, possibly after rounding `original` to 16 bits.

    The run may have loaded the base in 16 bits, and saved it in 32. The saved values are never
    rounded for this comparison, since that would hide small updates.
    """
    if original is None:
        return False
    passed_through = (torch.bfloat16, torch.float16) if saved.is_floating_point() else ()
    dtypes = dict.fromkeys([saved.dtype, *passed_through])
    return any(are_equal(original.to(dtype).to(saved.dtype), saved) for dtype in dtypes)
