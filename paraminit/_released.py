"""The paths under which released pickles name what has moved since."""

import importlib
import sys
import types

_MOVED = {"init.patch:Record": "managed.record:Record"}


class _OldModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        new = _MOVED.get(f"{self.__name__.removeprefix('paraminit.')}:{name}")
        if new is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        home, _, name = new.partition(":")
        return getattr(importlib.import_module(f"paraminit.{home}"), name)


def install() -> None:
    for old in _MOVED:
        name = f"paraminit.{old.partition(':')[0]}"
        while name != "paraminit":
            sys.modules.setdefault(name, _OldModule(name))
            name = name.rpartition(".")[0]
