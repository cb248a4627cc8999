"""setuptools' extensions: note their sources and fate, and stop at once if none has CUDA code."""

import os
import re
import sys
from types import ModuleType
from typing import Any

from . import shared
from .shared import Config

_KNOWN_BUILDERS = ("setuptools", "distutils", "Cython", "torch", "abc", "typing")


def watch_extensions(module: ModuleType, config: Config) -> None:
    base = next(c for c in module.build_ext.__mro__ if "_build_extensions_serial" in vars(c))
    build_all = base.build_extensions

    def build(command: Any) -> None:
        extensions = command.extensions
        sources = [os.fspath(source) for extension in extensions for source in extension.sources]
        for source in sources:
            shared.report(config, shared.PLANNED, shared.project_path(source, config))
        _stop_if_cpu_only(command, sources, config)
        build_all(command)
        for extension in extensions:
            if extension.optional and not os.path.exists(command.get_ext_fullpath(extension.name)):
                source = shared.project_path(next(iter(extension.sources), "."), config)
                shared.report(config, shared.LEFT_OUT, source)

    base.build_extensions = build


def _stop_if_cpu_only(command: Any, sources: list[str], config: Config) -> None:
    if any(source.endswith(".cu") for source in sources):
        shared.note_cuda_source(config)
    # A project's own builder, or ready-made objects, may yet bring kernels.
    is_plain = not any(map(_may_run_nvcc, _own_builders(command)))
    is_plain = is_plain and not any(extension.extra_objects for extension in command.extensions)
    if sources and is_plain and shared.may_be_cpu_only(config):
        sys.exit(shared.CPU_ONLY)


def _own_builders(command: Any) -> list[type]:
    kinds = type(command).__mro__[:-1]
    return [kind for kind in kinds if kind.__module__.partition(".")[0] not in _KNOWN_BUILDERS]


def _may_run_nvcc(builder: type) -> bool:
    """By the names and texts in its methods, since setup.py runs with no file behind it."""
    codes = [method.__code__ for method in vars(builder).values() if hasattr(method, "__code__")]
    words = " ".join(str(word) for code in codes for word in (*code.co_names, *code.co_consts))
    return bool(re.search(r"(?i)nvcc|cuda|kernel|make|subprocess|spawn|system", words))
