"""Match a plan's patterns with a model's modules and parameters."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from paraminit._compat import hf
from paraminit._compat.torch_module import children_of, parameters_of
from paraminit.introspection import is_instance
from paraminit.modules.holdings import TensorKind, join, registered, walk
from paraminit.modules.matcher import plain_name, suggestion, unwrap
from paraminit.modules.repeats import outermost
from paraminit.parallel import styles
from paraminit.parallel.styles import SplitDims

Patterns = Mapping[str, Any]
"""A plan: it maps dotted names, in which `*` matches any one part, to styles."""


class PlanEntry(NamedTuple):
    """A rule: the styles that a plan gives to one module and its parameters."""

    name: str
    module: nn.Module
    style: Any
    """The style of the module's forward. None if only its parameters have styles."""
    parameters: dict[str, Any]
    """The style of each of its own parameters that has one."""

    @property
    def cut(self) -> SplitDims | None:
        """How the module's style splits it, or None if the style is not known."""
        return SplitDims() if self.style is None else styles.cut_of(self.style, self.module)

    def dims(self) -> dict[str, int]:
        """Return the dimension along which each parameter is split, where its style is known."""
        dims = {}
        for key, style in self.parameters.items():
            cut = styles.cut_of(style, self.module) or SplitDims()
            dims[key] = cut.dim_of(key, parameters_of(self.module)[key])
        return {key: dim for key, dim in dims.items() if dim is not None}


def resolve(model: nn.Module, attribute: str, given: Patterns | None) -> list[PlanEntry]:
    """Return the rules of the plan `given`, or else of the model's own plan in `attribute`."""
    if given is not None:
        rules = list(_match("", model, given, must_match=True))
    else:
        owners = _owners(model, attribute)
        rules = [rule for name, m in owners for rule in _match(name, m, getattr(m, attribute))]
    if not rules:
        raise ValueError(
            f"{type(model).__name__} has no {attribute} that says how to split it. Pass "
            f"{attribute}=, with a style for each layer, or split the model before the call."
        )
    rules = [inner for rule in rules for inner in _through_adapters(rule)]
    for rule in rules:
        _check(rule)
    return _keeping_ties(model, rules)


def _owners(model: nn.Module, attribute: str) -> list[tuple[str, nn.Module]]:
    """Return the outermost modules that have a plan of their own in `attribute`."""

    def has_plan(_: str, module: nn.Module) -> bool:
        # PEFT's wrappers pass on the attributes of the model inside, whose names are shorter.
        is_own = attribute in vars(module) or hasattr(type(module), attribute)
        return is_own and bool(getattr(module, attribute))

    return [("", model)] if has_plan("", model) else list(outermost("", model, has_plan))


def _match(
    prefix: str, root: nn.Module, plan: Patterns, must_match: bool = False
) -> Iterator[PlanEntry]:
    """Yield a rule for each module under `root` that `plan` covers. The last match wins."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"A plan maps names to styles, and is not a {type(plan).__name__}.")
    patterns = {key: key.split(".") for key in plan}
    unused, names = set(plan), []

    def style_of(name: str) -> Any:
        parts, matched = name.split("."), None
        names.append(name)
        for key, pattern in patterns.items():
            if len(pattern) == len(parts) and all(map(fnmatchcase, parts[::-1], pattern[::-1])):
                unused.discard(key)
                matched = _known(plan[key])
        return matched

    for name, module in walk(root, unwrap=lambda module: unwrap("", module)[1]):
        style = style_of(name)
        parameter_styles = {}
        for key in _parameter_keys(module):
            if key_style := style_of(join(name, key)) or style:
                parameter_styles[key] = key_style
        if style is not None or parameter_styles:
            yield PlanEntry(plain_name(join(prefix, name)), module, style, parameter_styles)
    if must_match and unused:
        key = min(unused)
        raise ValueError(f"{key!r} in the plan matches nothing.{suggestion(key, names)}")


def _known(style: Any) -> Any:
    """Check that `style` is a `ParallelStyle` or a name in transformers, and resolve any alias."""
    if is_instance(style, styles.TORCH_STYLES, "ParallelStyle"):
        return style
    if not isinstance(style, str):
        raise TypeError(f"{style!r} is neither a ParallelStyle nor the name of a style.")
    if style not in (known := hf.parallel_styles()):
        raise ValueError(f"transformers has no style {style!r}.{suggestion(style, list(known))}")
    return styles.ALIASES.get(style, style)


def _through_adapters(rule: PlanEntry) -> list[PlanEntry]:
    """Turn a rule for a layer that PEFT has wrapped into rules for the layers inside.

    Of LoRA's two factors, one is split together with the base layer.
    """
    children, cut = children_of(rule.module), rule.cut or SplitDims()
    if not {"base_layer", "original_module"} & set(children) or rule.style == "mla_kv_a_proj":
        return [rule]
    paths = ["base_layer"] if "base_layer" in children else []
    if cut.weight is None or not cut.is_self_contained:
        holders = {name.partition(".")[0] for name, _ in rule.module.named_parameters()}
        is_lora = holders == {"base_layer", "lora_A", "lora_B"}
        if not is_lora or cut not in (styles.COLWISE, styles.ROWWISE):
            raise ValueError(
                f"{rule.name} has an adapter that cannot be split with it. Only plain LoRA on "
                "linear layers can: adapt other layers, or leave this key out."
            )
        factor = "lora_B" if cut == styles.COLWISE else "lora_A"
        paths += [f"{factor}.{adapter}" for adapter in children[factor]]
    modules = {path: rule.module.get_submodule(path) for path in paths}
    return [
        PlanEntry(
            join(rule.name, path),
            module,
            rule.style,
            dict.fromkeys(_parameter_keys(module), rule.style),
        )
        for path, module in modules.items()
    ]


def _parameter_keys(module: nn.Module) -> list[str]:
    return [key for key, parameter in parameters_of(module).items() if parameter is not None]


def _check(rule: PlanEntry) -> None:
    """Raise if the rule's styles cannot be applied to its module."""
    if rule.cut is not None and rule.cut.weight is not None:
        weight = parameters_of(rule.module).get("weight")
        if weight is None or not weight.is_floating_point():
            raise ValueError(
                f"{rule.name} has no plain weight to split: it is quantized, stored or computed "
                "from other parameters. Leave this key out."
            )
    if not all(isinstance(s, str) or s is rule.style for s in rule.parameters.values()):
        raise ValueError(f"A ParallelStyle is for a module, and not a parameter of {rule.name}.")


def _keeping_ties(model: nn.Module, rules: list[PlanEntry]) -> list[PlanEntry]:
    """Drop the rules that would split tied weights differently, so that those stay whole.

    Raise if the neighbouring layers depend on such a rule's split.
    """
    by_module = {rule.module: rule for rule in rules}
    holdings: dict[int, list[Any]] = {}
    for holding in registered(walk(model)):
        if holding.kind is TensorKind.PARAMETER:
            holdings.setdefault(id(holding.tensor), []).append(holding)
    dropped = set()
    for tie in (tie for tie in holdings.values() if len(tie) > 1):
        tie_rules = [by_module.get(holding.module) for holding in tie]
        if (
            len(
                {r and r.dims().get(holding.key) for r, holding in zip(tie_rules, tie, strict=True)}
            )
            > 1
        ):
            if not all(rule.cut and rule.cut.is_self_contained for rule in tie_rules if rule):
                raise ValueError(
                    f"{tie[0].name} and {tie[1].name} are tied, but the plan splits them in "
                    "different ways. Give both styles that split the same dimension."
                )
            dropped |= {holding.module for holding in tie}
    return [rule for rule in rules if rule.module not in dropped]
