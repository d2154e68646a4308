"""Load weights that `save_pretrained` wrote under other names than the model has for them.

transformers converts some models' keys as it saves, such as Mixtral's fused experts. `Trainer`
resumes a plain model with `load_state_dict(strict=False)`, which silently skips all of those keys.
"""

from pathlib import Path

from torch import nn

from paraminit.context.load import load
from paraminit.errors import WeightsError
from paraminit.integrations.trainers import handover
from paraminit.loading.conversions import Conversions, is_pretrained
from paraminit.modules.matcher import plain_name, unwrap
from paraminit.ranks import launcher
from paraminit.weights import folders
from paraminit.weights.opening import open_as_saved


def load_if_converted(model: nn.Module, folder: Path) -> bool:
    """Load the weights in `folder` and return True if the stock code would skip some of them.

    Otherwise change nothing and return False.
    """
    model = unwrap("", model)[1]
    file = next(filter(Path.is_file, (folder / name for name in folders.MODEL_NAMES)), None)
    if file is None or not is_pretrained(model) or not (lost := _converted_keys(model, file)):
        return False
    load(model, file, strict=False)  # as lenient as the stock code
    line = f"Restored the weights from {file.name}, with the {len(lost)} that were saved converted."
    handover.log(line, launcher.rank())
    return True


def _converted_keys(model: nn.Module, file: Path) -> list[str]:
    """Return the keys in `file` that match a tensor of `model` only after conversion."""
    try:
        (checkpoint,) = open_as_saved(file)
    except WeightsError:
        return []  # the stock code reads it, or fails
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    names = {plain_name(name): tensor for name, tensor in tensors}
    keys = [plain_name(key) for key in checkpoint.tensors]
    if names.keys() >= set(keys):
        return []
    routes = Conversions(model).routes(keys, names)
    return [key for key, route in routes.items() if key not in names and route.name in names]
