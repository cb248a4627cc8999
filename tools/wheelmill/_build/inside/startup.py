"""Runs as each of the build's Pythons starts, and changes torch and setuptools once they load."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from .extensions import watch_extensions
from .shared import Config, read_config
from .torch_gpus import report_our_gpus

_Change = Callable[[ModuleType, Config], None]


class _AfterImport:
    def __init__(self, changes: dict[str, _Change]) -> None:
        self._changes, self._finding = changes, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._changes or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self._changes[name](module, read_config())

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


def install() -> None:
    changes: dict[str, _Change] = {
        "torch": report_our_gpus,
        "setuptools.command.build_ext": watch_extensions,
    }
    sys.meta_path.insert(0, _AfterImport(changes))
