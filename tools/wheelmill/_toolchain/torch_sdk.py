"""All that a stable-ABI build needs of torch: its headers, and libraries to link against.

The libraries are stubs that define the names declared by the C shim, so that a call to anything
else stays undefined and the wheel never depends on the build's copy.
"""

import hashlib
import re
from pathlib import Path

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.http import read_remote_folder

_SHIM_FOLDERS = ("torch/csrc/inductor/aoti_torch", "torch/csrc/stable/c")
_EXPORT = re.compile(r"^AOTI_TORCH_EXPORT\b[^;(#]*?(\w+)\s*\(", re.MULTILINE)
_CUDA_ONLY = re.compile(r"cuda(?<!device_type_cuda)")


def fetch_headers(url: str, include: Path, reporter: Reporter) -> str:
    """Unpack the headers, and return one hash of their names and contents."""
    hashes = []
    for name, content in read_remote_folder(url, "torch/include/", reporter).items():
        if not (include / name).resolve().is_relative_to(include.resolve()):
            raise StepError(f"torch's wheel has an unsafe path, {name}. Check the index.")
        (include / name).parent.mkdir(parents=True, exist_ok=True)
        (include / name).write_bytes(content)
        hashes.append(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()


def shim_symbols(include: Path) -> dict[str, list[str]]:
    """The C shim's function names, by the library that defines them."""
    names = {
        name
        for folder in _SHIM_FOLDERS
        for header in (include / folder).rglob("*.h")
        for name in _EXPORT.findall(header.read_text(encoding="utf-8"))
    }
    cuda = {name for name in names if _CUDA_ONLY.search(name)}
    return {"torch_cpu": sorted(names - cuda), "torch_cuda": sorted(cuda)}
