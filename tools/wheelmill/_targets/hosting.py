"""The address of an index of torch builds, which placeholders make one for each CUDA version."""

import re
from urllib.parse import urlsplit

from wheelmill._base.addresses import check_address
from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.versions import is_nightly

PYTORCH_INDEX = "https://download.pytorch.org/whl/{folder}"
_PLACEHOLDER = re.compile(r"\{\s*([^{}]*?)\s*\}")


def fill_address(template: str, torch: str, cuda: Cuda | None) -> str:
    label = cuda.label if cuda else "cpu"
    values = {
        "folder": f"nightly/{label}" if is_nightly(torch) else label,
        "cuda.label": label,
        "cuda": str(cuda or label),
        "cuda.major": str(cuda.major if cuda else label),
    }

    def value(found: re.Match[str]) -> str:
        if found[1] not in values:
            raise InputError(f"Unknown placeholder {found[0]}. {suggest(found[1], values)}")
        return values[found[1]]

    return _PLACEHOLDER.sub(value, template).rstrip("/")


def check_template(template: str) -> str:
    """For the matrix, which is committed, and so may hold no login."""
    address = fill_address(template, "0", Cuda(12, 8))
    if urlsplit(address.partition("//")[0]).scheme != "file":
        check_address(address)
    return template
