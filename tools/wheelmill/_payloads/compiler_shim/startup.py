"""Runs as each of the build's Pythons starts, and changes torch and setuptools once they load."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType

from .cpp_extension import accept_every_target, old_imports_served
from .extensions import watch_extensions
from .shared import Config, read_config
from .torch_gpus import report_our_gpus

_Change = Callable[[ModuleType, Config], None]
_CPP_EXTENSION = "torch.utils.cpp_extension"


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
                with old_imports_served() if name == _CPP_EXTENSION else nullcontext():
                    execute(module)
                self._changes[name](module, read_config())

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


def install() -> None:
    changes: dict[str, _Change] = {
        "torch": report_our_gpus,
        "setuptools.command.build_ext": watch_extensions,
    }
    if "torch-helper" not in read_config()["off"]:
        changes[_CPP_EXTENSION] = accept_every_target
    sys.meta_path.insert(0, _AfterImport(changes))
