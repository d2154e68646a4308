"""`Config`: a whole recipe, as typed and checked data."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from paraminit.errors import ConfigError
from paraminit.recipe import schema, syntax, values
from paraminit.recipe.schema import SECTIONS, VERSION
from paraminit.recipe.sections import (
    Checkpointing,
    Compile,
    Materialize,
    Norms,
    Sharding,
    Storage,
    blaming,
)

ConfigLike: TypeAlias = "Config | Mapping[str, Any] | str | os.PathLike[str]"


class _Origin(NamedTuple):
    """How a config was written down, so that errors name its file and `save` keeps its text."""

    data: dict[str, Any] | None = None
    """The keys and spellings that were given, with paths that are valid from any folder."""
    file: Path | None = None
    text: str | None = None


@dataclass(frozen=True)
class Config:
    """What `prepare` does to a model, with one section for each step.

    `storage`, `checkpointing` and `compile` are left out if they are `None`. For the other
    sections, `None` means the defaults, which for `sharding` is FSDP2.

    Sections may be given as dicts, and values in any of their spellings. A bad key or value is a
    `ConfigError`, which names the file, the key's path and the nearest valid spelling.
    """

    version: int = VERSION
    blocks: tuple[str, ...] | None = None
    norms: Norms = field(default_factory=Norms)
    storage: Storage | None = None
    checkpointing: Checkpointing | None = None
    compile: Compile | None = None
    sharding: Sharding = field(default_factory=Sharding)
    materialize: Materialize = field(default_factory=Materialize)

    _origin = _Origin()  # This is not a field, so configs with the same meaning compare equal.

    def __post_init__(self) -> None:
        object.__setattr__(self, "version", schema.read_version(self.version))
        if self.blocks is not None:
            with blaming("blocks"):
                object.__setattr__(self, "blocks", values.some_texts(self.blocks))
        for name in SECTIONS:
            object.__setattr__(self, name, schema.read_section(name, getattr(self, name)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Config":
        """Return the config that `data` describes. Paths are relative to the working directory."""
        with blaming():
            table = schema.read_table(data)
        return cls(**schema.arguments(table))._from(_Origin(table))

    @classmethod
    def load(cls, source: ConfigLike) -> "Config":
        """Read a `.yaml`, `.yml`, `.json` or `.toml` file, or a dict.

        A relative path in a file is resolved against that file's folder, if it exists there.
        """
        if isinstance(source, Config):
            return source
        if isinstance(source, Mapping):
            return cls.from_dict(source)
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"A config is a Config, a dict or a path, not {type(source).__name__}.")
        path = Path(source).expanduser()
        if not path.exists() or path.is_dir():
            raise FileNotFoundError(f"There is no config file at {str(path)!r}.")
        with blaming(path):
            kind, text = syntax.syntax_of(path), syntax.read_text(path)
            return cls._parsed(text, kind, path)

    def to_dict(self) -> dict[str, Any]:
        """Return this config as plain data: the keys that were given, as they were spelt."""
        return values.plain(self._canonical() if self._origin.data is None else self._origin.data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that loads as this config, in the syntax that the file's suffix names.

        A config that was read from a file of that syntax keeps its text, with the comments.
        """
        path = Path(path).expanduser()
        with blaming(path):
            kind = syntax.syntax_of(path)
        origin = self._origin
        text = origin.text if origin.file and syntax.syntax_of(origin.file) == kind else None
        if not self._is_meant_by(text, kind, path):
            text = syntax.render({"version": self.version} | self.to_dict(), kind)
        if not self._is_meant_by(text, kind, path):
            text = syntax.render(self._canonical(), kind)
        path.write_text(text or "", encoding="utf-8")

    def replace(self, **changes: Any) -> "Config":
        """Return a copy with `changes`. A dict changes only the keys of its section that it names.

        `None` removes a key or a section: `replace(checkpointing={"target": 4}, compile=None)`.
        """
        changed = Config.from_dict(schema.merged(self.to_dict(), changes))
        return changed._from(changed._origin._replace(file=self._origin.file))

    def _blaming(self, key: str) -> contextlib.AbstractContextManager[None]:
        """Return a context that turns errors into a `ConfigError` naming this file and `key`."""
        return blaming(self._origin.file, key)

    @classmethod
    def _parsed(cls, text: str, kind: str, path: Path) -> "Config":
        data = syntax.parse(text, kind)
        if data is None:
            raise ValueError(f"It is empty. For the defaults, give only a version of {VERSION}.")
        config = cls.from_dict(schema.anchored(schema.read_table(data), path.absolute().parent))
        return config._from(config._origin._replace(file=path, text=text))

    def _from(self, origin: _Origin) -> "Config":
        """Set the origin of this config, and return the config."""
        object.__setattr__(self, "_origin", origin)
        return self

    def _is_meant_by(self, text: str | None, kind: str, path: Path) -> bool:
        """Return whether `text`, saved at `path`, would load as this config."""
        with contextlib.suppress(ConfigError):
            return text is not None and self._parsed(text, kind, path) == self
        return False

    def _canonical(self) -> dict[str, Any]:
        """Return plain data with the keys that differ from their defaults, in standard spelling."""
        data = {}
        for key in dataclasses.fields(self):
            value = getattr(self, key.name)
            if key.name in SECTIONS and value is not None:
                value = value.changed() or ({} if key.default is None else None)
            if value is not None:
                data[key.name] = value
        return values.plain(data)
