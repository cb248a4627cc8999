"""Have torch's cpp_extension work with GPUs and a setuptools that are newer than it."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from .shared import Config

_WORD = re.compile(r"(\d+)\.(\d[af]?)(\+PTX)?")


@contextmanager
def old_imports_served() -> Iterator[None]:
    """Before 2.2 it takes packaging from pkg_resources, which setuptools no longer has."""
    if not re.match(r"1\.|2\.[01]\.", str(sys.modules["torch"].__version__)):
        yield
        return
    import_module("setuptools")  # it brings a packaging, if the build has no other
    try:
        import_module("packaging.version")
    except ImportError:  # a setuptools so old that its pkg_resources will do
        yield
        return
    stand_in, real = ModuleType("pkg_resources"), sys.modules.get("pkg_resources")
    vars(stand_in)["packaging"] = sys.modules["packaging"]
    sys.modules["pkg_resources"] = stand_in
    try:
        yield
    finally:
        del sys.modules["pkg_resources"]
        if real:
            sys.modules["pkg_resources"] = real


def accept_every_target(cpp_extension: ModuleType, config: Config) -> None:
    """It refuses those that are not in its own list, such as 10.0f."""
    torchs_own = getattr(cpp_extension, "_get_cuda_arch_flags", None)
    if not torchs_own:
        return

    def arch_flags(*arguments: object, **options: object) -> object:
        try:
            return torchs_own(*arguments, **options)
        except ValueError:
            words = re.findall(r"[^;\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
            targets = [found for word in words if (found := _WORD.fullmatch(word))]
            if not targets or len(targets) < len(words):
                raise
            return [flag for target in targets for flag in _flags(target)]

    vars(cpp_extension)["_get_cuda_arch_flags"] = arch_flags


def _flags(target: re.Match[str]) -> list[str]:
    code, kinds = target[1] + target[2], ("sm", "compute") if target[3] else ("sm",)
    return [f"-gencode=arch=compute_{code},code={kind}_{code}" for kind in kinds]
