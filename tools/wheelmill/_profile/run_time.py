"""Signs that a package compiles its kernels as it runs."""

import re

from wheelmill._profile.gpu_support import is_sample
from wheelmill._targets.libraries import stem
from wheelmill._wheel.facts import Facts

_SOURCE_OR_TOOL = re.compile(r"\.cuh?$|(?:^|/)(?:nvcc|ptxas)(?:\.exe)?$|libdevice[^/]*\.bc$")
_LIBRARIES = frozenset(("nvrtc", "nvjitlink", "nvvm"))
_DISTRIBUTIONS = re.compile(
    r"nvidia-(?:cuda-nvrtc|cuda-nvcc|nvjitlink|nvvm|cutlass-dsl)(?:-cu\d+)?|"
    r"(?:pytorch-)?triton(?:-windows)?|cuda-tile|numba-cuda|pycuda|cupy(?:-cuda\w+)?"
)
_TOOLKIT_EXTRAS = frozenset(("nvrtc", "nvcc", "nvjitlink", "nvvm", "all"))


def has_compiler_or_sources(facts: Facts) -> bool:
    if any(_SOURCE_OR_TOOL.search(path) and not is_sample(path) for path in facts.files):
        return True
    if any(stem(name) in _LIBRARIES for library in facts.libraries for name in library.needed):
        return True
    # Only where Python files were read, as they are for `doctor`.
    if any(file.compiles_kernels and not is_sample(file.path) for file in facts.python_files):
        return True
    if not facts.distribution:
        return False
    required = facts.distribution.requirements
    if not _TOOLKIT_EXTRAS.isdisjoint(required.extras_of("cuda-toolkit")):
        return True
    return any(map(_DISTRIBUTIONS.fullmatch, required.names(extras=False)))
