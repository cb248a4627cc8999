"""What the places that serve wheels allow, and the address of an index of torch builds."""

import re
from urllib.parse import urlsplit

from wheelmill._base.addresses import check_address
from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.versions import is_nightly

# The largest file that each takes. PyPI raises its limit on request.
PYPI_MAX_SIZE, GITHUB_MAX_SIZE = 100 * 2**20, 2 * 2**30 - 1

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
            message = f"Unknown placeholder {found[0]}. {suggest(found[1], values)}"
            raise InputError("unknown-name", message)
        return values[found[1]]

    return _PLACEHOLDER.sub(value, template).rstrip("/")


def check_template(template: str) -> str:
    """For the matrix, which is committed, and so may hold no login."""
    address = fill_address(template, "0", Cuda(12, 8))
    if urlsplit(address.partition("//")[0]).scheme != "file":
        check_address(address)
    return template
