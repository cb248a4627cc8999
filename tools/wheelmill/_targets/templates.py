"""Names and addresses with placeholders in them, such as "pt{torch.short}{cuda.label}"."""

import re
from collections.abc import Callable, Iterable

from packaging.version import Version

from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.cuda import CPU, Cuda, cuda_label

# It takes in a "cu" that stands before it, since "cu{cuda.major}" is "cpu" for the CPU wheel.
_PLACEHOLDER = re.compile(r"(?P<cu>cu(?:da)?)?\{\s*(?P<name>[^{}]*?)\s*\}")
_OF_CUDA: dict[str, Callable[[Cuda], object]] = {
    "cuda": str,
    "cuda.label": cuda_label,
    "cuda.major": lambda cuda: cuda.major,
    "cuda.short": lambda cuda: f"{cuda.major}{cuda.minor}",
}
_OF_TORCH: dict[str, Callable[[Version], str]] = {
    "torch": lambda torch: torch.base_version,
    "torch.series": lambda torch: f"{torch.major}.{torch.minor}",
    "torch.short": lambda torch: f"{torch.major}{torch.minor}",
    "torch.digits": lambda torch: f"{torch.major}{torch.minor}{torch.micro}",
}
CUDA_PLACEHOLDERS, TORCH_PLACEHOLDERS = tuple(_OF_CUDA), tuple(_OF_TORCH)


def has_placeholder(template: str, names: Iterable[str]) -> bool:
    return not {found["name"] for found in _PLACEHOLDER.finditer(template)}.isdisjoint(names)


def check_names(template: str, *known: str) -> str:
    for found in _PLACEHOLDER.finditer(template):
        if found["name"] not in known:
            message = f"Unknown placeholder {{{found['name']}}}. {suggest(found['name'], known)}"
            raise InputError("unknown-name", message)
    return template


def fill(template: str, cuda: Cuda | None, torch: str | None = None, **others: str) -> str:
    """No CUDA version stands for the CPU. With no torch, torch's placeholders are unknown."""
    check_names(template, *_OF_CUDA, *(_OF_TORCH if torch else ()), *others)

    def value(found: re.Match[str]) -> str:
        name, start = found["name"], found["cu"] or ""
        if name in _OF_CUDA:
            return f"{start}{_OF_CUDA[name](cuda)}" if cuda else CPU
        if name in _OF_TORCH:
            version = Version(str(torch))
            # Each night's ABI is its own, so its wheel must not take the release's name.
            night = f".dev{version.dev}" if version.is_devrelease else ""
            return f"{start}{_OF_TORCH[name](version)}{night}"
        return start + others[name]

    return _PLACEHOLDER.sub(value, template)
