"""An adapter's tensors give its outputs only with the settings that it was trained with.

Most settings show in the tensors' names and shapes. The others are compared here, between the
`adapter_config.json` beside a checkpoint and the config of the adapter that it is loaded into.
"""

import json

from torch import nn

from paraminit.fill.loading.adapters import Adapters
from paraminit.fill.loading.matching import Match
from paraminit.modules.holdings import walk
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import refuse
from paraminit.weights.folders import ADAPTER_CONFIG, read_json

# They scale an adapter's output, or say where its values apply.
_SETTINGS = (
    "lora_alpha",
    "alpha",
    "alpha_pattern",
    "use_rslora",
    "scaling",
    "random_loc_seed",
    "trainable_token_indices",
    "token_indices",
)


def check_adapter_settings(model: nn.Module, checkpoint: Checkpoint, matched: Match) -> None:
    path = checkpoint.folder and checkpoint.folder / ADAPTER_CONFIG
    if not (path and path.is_file()):
        return
    adapters = Adapters(model)
    loaded = {adapters.owner(entry.name) for entry in matched.found} - {None}
    tables = (vars(module).get("peft_config") for _, module in walk(model))
    configs = [table[name] for table in tables if table for name in loaded if name in table]
    # One config cannot be that of several adapters.
    if len(loaded) != 1 or not configs:
        return
    saved = read_json(path)

    def differences(config: object) -> list[str]:
        own = {key: getattr(config, key) for key in _SETTINGS if hasattr(config, key)}
        own = json.loads(json.dumps(own, default=list))
        return [
            f"{key} is {saved[key]!r} there and {value!r} in the model"
            for key, value in own.items()
            if key in saved and (saved[key] or None) != (value or None)
        ]

    if differing := min(map(differences, configs), key=len):
        raise refuse(
            checkpoint.label,
            f"its {ADAPTER_CONFIG} differs from the model's adapter: {', '.join(differing)}. Build "
            "the adapter with the saved config, or pass strict=False to keep the model's settings.",
        )
