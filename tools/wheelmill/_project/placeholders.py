"""Words in braces that a variable or a config setting may hold, such as {gpus.cmake}."""

import re
from collections.abc import Callable

from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target
from wheelmill._targets.spelling import for_cmake, for_nvcc, for_torch

# Other braces are left alone, since values may hold JSON or a shell's own variables.
_PLACEHOLDER = re.compile(r"(?<!\$)\{\s*((?:gpus?|cuda)(?:\.\w+)?)\s*(?::([^{}]+))?\}")
_Spelling = Callable[[tuple[Target, ...]], list[str]]
_GPU_LISTS: dict[str, _Spelling] = {
    "gpus": lambda targets: [str(target.arch) for target in targets],
    "gpus.numbers": lambda targets: [target.arch.code for target in targets],
    "gpus.sm": lambda targets: [f"sm_{target.arch.code}" for target in targets],
    "gpus.torch": lambda targets: for_torch(targets).split(";"),
    "gpus.cmake": lambda targets: for_cmake(targets).split(";"),
    "gpus.nvcc": for_nvcc,
}
_NAMES = (*_GPU_LISTS, "cuda", "cuda.major")


def check_placeholders(text: str) -> str:
    for found in _PLACEHOLDER.finditer(text):
        if found[1] not in _NAMES:
            raise InputError(f"Unknown placeholder {found[0]}. {suggest(found[1], _NAMES)}")
    return text


def fill_placeholders(text: str, cuda: Cuda | None, targets: tuple[Target, ...]) -> str:
    """For the pure wheel, which has no CUDA version and no GPUs, each is empty."""

    def value(found: re.Match[str]) -> str:
        name, separator = found.groups()
        if name not in _GPU_LISTS:
            return "" if not cuda else str(cuda if name == "cuda" else cuda.major)
        usual = " " if name == "gpus.nvcc" else ";"
        return str(separator or usual).join(dict.fromkeys(_GPU_LISTS[name](targets)))

    return _PLACEHOLDER.sub(value, text)
