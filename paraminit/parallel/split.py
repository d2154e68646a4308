"""Apply a plan's rules, with torch's and transformers' own styles."""

from typing import TYPE_CHECKING, Any

from torch import nn

from paraminit import tape
from paraminit._compat import hf
from paraminit._compat.torch_module import parameters_of
from paraminit.parallel import styles
from paraminit.parallel.plans import PlanEntry

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def split(
    model: nn.Module, rules: list[PlanEntry], mesh: "DeviceMesh", tensor_mesh: "DeviceMesh"
) -> None:
    """Split `model` over `mesh` by `rules`, in place, and keep its ties and parameter attributes.

    Only the style that dispatches tokens to experts uses `tensor_mesh`. The ranks of that mesh
    share a batch, so each sends only a part of the batch to the experts.
    """
    from torch.distributed.tensor.parallel import parallelize_module

    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    config = next((c.get_text_config() for c in configs if hasattr(c, "get_text_config")), None)
    # Keep ids and not references, so that a real parameter is freed once it is split. The ids are
    # unique, since all the parameters exist now.
    ids = [{key: id(parameters_of(r.module)[key]) for key in r.parameters} for r in rules]
    replaced: dict[int, nn.Parameter] = {}
    for rule, before in zip(rules, ids, strict=True):
        parameters = parameters_of(rule.module)
        attributes = {key: tape.attributes(parameters[key]) for key in before}
        if rule.style is None or isinstance(rule.style, str):
            _apply_names(rule, mesh, tensor_mesh, config)
        else:
            parallelize_module(rule.module, mesh, rule.style)
        for key, original in before.items():
            vars(parameters[key]).update(attributes[key] | vars(parameters[key]))
            parameters[key] = replaced.setdefault(
                original, parameters[key]
            )  # each style unties its weight


def _apply_names(
    rule: PlanEntry, mesh: "DeviceMesh", tensor_mesh: "DeviceMesh", config: Any
) -> None:
    """Apply a rule whose styles are names in transformers.

    transformers' own loop cannot take a model whose weights are already tied.
    """
    known = hf.parallel_styles()
    for key, name in rule.parameters.items():
        known[name].validate_param(rule.module, key, mesh, parameter_name=f"{rule.name}.{key}")
        known[name].shard_param(rule.module, key, mesh)
    if rule.style == styles.DISPATCH:
        known[rule.style].install_forward(rule.module, mesh, tp_mesh=tensor_mesh)
    elif rule.style is not None:
        known[rule.style].install_forward(rule.module, mesh, config=config)
    hf.mark_as_split(rule.module)
