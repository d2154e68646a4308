"""One way to name modules: by class, class name, role, name pattern or predicate."""

import difflib
import fnmatch
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from torch import nn

from paraminit._compat.torch_module import WRAPPED_CHILDREN, children_of
from paraminit.modules.classes import own_class

Selector: TypeAlias = (
    "type | str | re.Pattern[str] | nn.Module | Callable[..., bool] | Iterable[Selector]"
)
Matcher: TypeAlias = Callable[[str, nn.Module], bool]

# Each role has two patterns: for the end of a class name (see `fold`), and for the attribute that
# such a module is usually assigned to.
_ROLES = {
    "attention": (r"(attention|attn)(\dd?)?$", r"(self_|cross_)?(attention|attn)\d?"),
    "mlp": (
        r"(mlp|feedforward|ffn|layerff|moe|moeblock)$",
        r"mlp|ffn?|feed_forward|ff_context",
    ),
    "norm": (r"(?<!pre)(?<!post)norm(\d+d?|zero|zerosingle|single|continuous|gated)?$", r"(?!)"),
}
ROLES = tuple(_ROLES)
_REGEX_SIGNS = re.compile(r"[\\^$+(|{]")


def matcher(selector: Selector) -> Matcher:
    """Return a function of (dotted name, module) that says whether `selector` covers the module.

    A selector is one of these, or a list of them:

    - a class, which covers its subclasses, or a module itself;
    - a class name, whatever its letter case or underscores, or a role: `"attention"`, `"mlp"`,
      `"norm"`;
    - a glob for the end of the dotted name (`"lm_head"`, `"layers.*.mlp"`), whose `*` stops at
      dots;
    - a regular expression, searched in the dotted name: a compiled one, or a string with any of
      the characters ``\\ ^ $ + ( | {``;
    - a predicate of `(module)` or of `(name, module)`.
    """
    tests = [_single_matcher(item) for item in flatten(selector)]
    return lambda name, module: any(test(name, module) for test in tests)


def find_modules(model: nn.Module, selector: Selector) -> dict[str, nn.Module]:
    """Return every module that `selector` covers, nested ones too, once each and in model order."""
    matches = matcher(selector)
    names: dict[nn.Module, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if module not in names and matches(name, module):
            names[module] = name
    return {name: module for module, name in names.items()}


def flatten(selector: Selector) -> Iterator[Any]:
    """Yield the single selectors in a list that is nested to any depth."""
    if isinstance(selector, Iterable) and not isinstance(selector, str | bytes | type | nn.Module):
        for item in selector:
            yield from flatten(item)
    else:
        yield selector


def class_matcher(kind: type | str) -> Matcher:
    """Return a matcher for a class, a class name or a role."""
    if isinstance(kind, type):
        return lambda name, module: isinstance(module, kind)
    folded = fold(kind)
    ending, attribute = _ROLES.get(folded, (None, None))
    verdicts: dict[type, bool] = {}

    def matches(name: str, module: nn.Module) -> bool:
        cls = type(module)
        if cls not in verdicts:
            # Base classes count, since fully_shard and parametrizations swap in a subclass.
            names = [fold(base.__name__) for base in cls.__mro__]
            verdicts[cls] = any(re.search(ending, n) if ending else n == folded for n in names)
        if verdicts[cls] or attribute is None:
            return verdicts[cls]
        return re.fullmatch(attribute, name.rpartition(".")[2]) is not None

    return matches


def no_match_error(
    what: str, wanted: Any, modules: Iterable[nn.Module], words: Iterable[str] = ()
) -> ValueError:
    """Return the error for a selector that matches nothing.

    The message starts with `what`, suggests the class name or the one of `words` that is nearest to
    `wanted`, and lists the classes of `modules`.
    """
    classes = sorted({class_name(module) for module in modules})
    spelling = wanted.__name__ if isinstance(wanted, type) else wanted
    hint = suggestion(spelling, [*classes, *words]) if isinstance(spelling, str) else ""
    return ValueError(f"{what}.{hint} The model's classes are: {', '.join(classes)}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" sentence for the choice nearest to `word`, or "" if none is near."""
    spellings = {fold(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(fold(word), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def fold(name: str) -> str:
    """Return `name` in lower case and without underscores."""
    return name.replace("_", "").lower()


def class_name(module: nn.Module) -> str:
    """Return the name of the module's original class, ignoring overlays such as FSDP2's."""
    return own_class(module).__name__


def unwrap(name: str, module: nn.Module) -> tuple[str, nn.Module]:
    """Return the name and module inside any FSDP1, `checkpoint_wrapper` or compile wrappers."""
    children = children_of(module)
    for attribute in WRAPPED_CHILDREN:
        if attribute in children:  # TorchScript's table has no `get`
            return unwrap(f"{name}.{attribute}" if name else attribute, children[attribute])
    return name, module


def plain_name(name: str) -> str:
    """Return a dotted name as it was before any module on its path was wrapped."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_CHILDREN)


def _single_matcher(item: Any) -> Matcher:
    if isinstance(item, type):
        return class_matcher(item)
    if isinstance(item, nn.Module):
        return lambda name, module: module is item
    if isinstance(item, re.Pattern):
        return lambda name, module: item.search(plain_name(name)) is not None
    if isinstance(item, str):
        by_class, by_name = class_matcher(item), _name_matcher(item)
        return lambda name, module: by_class(name, module) or by_name(name, module)
    if callable(item):
        if _required_arguments(item) >= 2:
            return lambda name, module: bool(item(plain_name(name), module))
        return lambda name, module: bool(item(module))
    raise TypeError(
        f"Modules are selected by class, class name, name pattern or predicate, not by {item!r}."
    )


def _name_matcher(pattern: str) -> Matcher:
    """Return a matcher of dotted names, for a regular expression or a glob."""
    if _REGEX_SIGNS.search(pattern):
        try:
            return _single_matcher(re.compile(pattern))
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}.") from None
    globs = plain_name(pattern).split(".")

    def matches(name: str, module: nn.Module) -> bool:
        parts = plain_name(name).split(".")[-len(globs) :]
        return len(parts) == len(globs) and all(map(fnmatch.fnmatchcase, parts, globs))

    return matches


def _required_arguments(function: Callable[..., Any]) -> int:
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in inspect.signature(function).parameters.values()
    )
