"""A config's sections: one dataclass for each step of `prepare`, with a field for each key."""

# ruff: noqa: RUF009 (`_key` gives a `dataclasses.field`)

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from paraminit.base.sizes import parse_size
from paraminit.engines import ENGINES
from paraminit.errors import ConfigError
from paraminit.recipe import values
from paraminit.recompute.policy import MODES

_compute_dtype = values.dtype(torch.float32, torch.bfloat16, torch.float16)
_storage_dtype = values.dtype(torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16)


@contextlib.contextmanager
def blaming(*places: object) -> Iterator[None]:
    """Re-raise an error about a value as a `ConfigError` that starts with the file or key path."""
    try:
        yield
    except (ValueError, TypeError, FileNotFoundError) as error:
        message = ": ".join(str(part) for part in (*places, error) if part)
        raise ConfigError(message) from None


def _key(read: values.Reader, default: Any = None) -> Any:
    """Return a dataclass field whose value `Section` passes through `read`."""
    return dataclasses.field(default=default, metadata={"read": read})


def _patterns(value: Any) -> tuple[str, ...]:
    for pattern in values.texts(value):
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
    return values.texts(value)


def read_target(value: Any) -> Any:
    """Check a checkpointing target, and return it with each None replaced by "all"."""
    if isinstance(value, dict):
        return {key: read_target(item) for key, item in value.items()}
    if isinstance(value, list):
        if None in value:
            raise ValueError("A list of blocks has an empty item. Fill it in, or take it out.")
        return [read_target(item) for item in value]
    if isinstance(value, float):
        raise ValueError(f"{value} is not a whole number of blocks.")
    return "all" if value is None else value  # TOML could not save a null.


def _engine(value: Any) -> str:
    return values.choice(*(engine.name for engine in ENGINES))(value)


def _path_or_table(value: Any) -> Any:
    if not (isinstance(value, str | dict) and value):
        raise ValueError(f"{values.shown(value)} is neither a path nor a DeepSpeed config.")
    return value


class Section:
    """The base of all sections. Each key is parsed and checked on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value is not field.default:
                with blaming(self._path(field.name)):
                    parsed = field.metadata["read"](values.plain(value))
                    object.__setattr__(self, field.name, parsed)
        self._check()

    def _check(self) -> None:
        """Raise if keys contradict one another."""

    def _path(self, key: str) -> str:
        return f"{type(self).__name__.lower()}.{key}"

    def _refuse(self, key: str, why: str) -> None:
        raise ConfigError(f"{self._path(key)}: {why}")

    def changed(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}


@dataclass(frozen=True)
class Norms(Section):
    """Whether to run `apply_low_precision_norms` and `apply_fast_norms`."""

    low_precision: bool = _key(values.flag, False)
    fast: bool = _key(values.flag, False)


@dataclass(frozen=True)
class Storage(Section):
    """The options for keeping frozen weights in low precision (`apply_layerwise_upcasting`)."""

    dtype: torch.dtype = _key(_storage_dtype, torch.float8_e4m3fn)
    compute_dtype: torch.dtype | None = _key(_compute_dtype)
    scaling: str = _key(values.choice("channel", "none"), "channel")
    skip: tuple[str, ...] = _key(_patterns, ("pos_embed", "patch_embed", "norm"))
    skip_classes: tuple[str, ...] = _key(values.texts, ())

    def _check(self) -> None:
        if self.compute_dtype and self.compute_dtype.itemsize <= self.dtype.itemsize:
            self._refuse("compute_dtype", f"It must be larger than storage.dtype, {self.dtype}.")


@dataclass(frozen=True)
class Checkpointing(Section):
    """The options for activation checkpointing (`apply_block_checkpointing`)."""

    target: Any = _key(read_target)
    mode: str = _key(values.choice(*MODES), "full")
    budget: int | None = _key(parse_size)

    def _check(self) -> None:
        if self.budget is not None and (self.target is not None or self.mode != "full"):
            self._refuse("budget", "A budget chooses the target and the mode, so leave those out.")


@dataclass(frozen=True)
class Compile(Section):
    """The options of `torch.compile`, which is applied to each transformer block."""

    backend: str = _key(values.word, "inductor")
    mode: str | None = _key(values.word)
    fullgraph: bool = _key(values.flag, False)
    dynamic: bool | None = _key(values.flag)


@dataclass(frozen=True)
class Sharding(Section):
    """The engine and its options. A key that belongs to another engine is an error."""

    engine: str = _key(_engine)
    replicas: int = _key(values.count, 1)
    param_dtype: torch.dtype | None = _key(_compute_dtype)
    reduce_dtype: torch.dtype | None = _key(_compute_dtype)
    reshard_after_forward: bool = _key(values.flag, True)
    deepspeed: str | dict[str, Any] | None = _key(_path_or_table)
    tensor_parallel: int = _key(values.count, 1)
    expert_parallel: int = _key(values.count, 1)

    def _check(self) -> None:
        if self.engine is None:
            object.__setattr__(self, "engine", self._default_engine())
        if self.engine == "deepspeed" and self.deepspeed is None:
            self._refuse("deepspeed", "This engine needs its config, as a path or a table.")
        for key in self.changed():
            if key == "engine":
                continue
            owners = [engine.name for engine in ENGINES if key in engine.keys]
            if self.engine not in owners:
                self._refuse(
                    key,
                    f"It is for {' and '.join(owners)}, and sharding.engine is {self.engine}. "
                    "Leave it out, or change the engine.",
                )

    def _default_engine(self) -> str:
        return "deepspeed" if self.deepspeed else "fsdp2"

    def changed(self) -> dict[str, Any]:
        keys = super().changed()
        if self.engine == self._default_engine():
            del keys["engine"]
        return keys


@dataclass(frozen=True)
class Materialize(Section):
    """The checkpoints that the weights come from, and the device to fill them on."""

    weights: tuple[str, ...] = _key(values.texts, ())
    rename: dict[str, str] | None = _key(values.text_table)
    on_mismatch: str = _key(values.choice("error", "init", "overlap"), "error")
    strict: bool | None = _key(values.flag)
    device: str | None = _key(values.device)

    def _check(self) -> None:
        for key in ("rename", "on_mismatch"):
            if key in self.changed() and not self.weights:
                self._refuse(key, "It has no effect without materialize.weights.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"strict_may_be_unset": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle the section. Release 0.1.0 pickled `strict=False` for a key that was not set."""
        if not state.pop("strict_may_be_unset", False):
            state["strict"] = state["strict"] or None
        vars(self).update(state)
