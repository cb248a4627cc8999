"""What the places that serve wheels allow, and the address of an index of torch builds."""

from urllib.parse import urlsplit

from wheelmill._base.addresses import check_address
from wheelmill._targets.cuda import Cuda, cuda_label
from wheelmill._targets.templates import fill
from wheelmill._targets.versions import is_nightly

# The largest file that each takes. PyPI raises its limit on request.
PYPI_MAX_SIZE, GITHUB_MAX_SIZE = 100 * 2**20, 2 * 2**30 - 1

PYTORCH_INDEX = "https://download.pytorch.org/whl/{folder}"


def fill_address(template: str, torch: str, cuda: Cuda | None) -> str:
    folder = ("nightly/" if is_nightly(torch) else "") + cuda_label(cuda)
    return fill(template, cuda, folder=folder).rstrip("/")


def check_template(template: str) -> str:
    """For the matrix, which is committed, and so may hold no login."""
    address = fill_address(template, "0", Cuda(12, 8))
    if urlsplit(address.partition("//")[0]).scheme != "file":
        check_address(address)
    return template
