"""The file that lists the precompiled Triton kernels of one GPU target, and their guards."""

import posixpath
from collections.abc import Mapping
from typing import Any

from wheelmill._base.errors import InputError
from wheelmill._base.stored import StoredFormat
from wheelmill._targets.gpus import parse_targets
from wheelmill._wheel.facts import TritonCubin, TritonFolder
from wheelmill._wheel.readers.members import printable

# The launcher, which cannot import this module, has these names too.
MANIFEST_FILE = "triton-kernels.json"
FRONT_FILE = "_precompiled.py"
KERNELS_FOLDER = "_precompiled_kernels"
_FORMAT = StoredFormat(schema=1, remedy="Download or build the wheel again.")


def is_manifest(path: str) -> bool:
    return path.split("/")[-3::2] == [KERNELS_FOLDER, MANIFEST_FILE]


def manifest_text(triton_version: str, kernels: Mapping[str, Any]) -> str:
    return _FORMAT.to_json({"triton": triton_version, "kernels": kernels}, indent=0)


def read_manifest(path: str, content: bytes) -> TritonFolder:
    folder = posixpath.dirname(path)

    def build(fields: Mapping[str, Any]) -> TritonFolder:
        kernels = fields["kernels"]
        cubins = (
            TritonCubin(
                kernel=printable(name),
                path=f"{folder}/{printable(cubin['file'])}",
                entry=printable(cubin["entry"]),
                sha256=printable(cubin["sha256"]),
                shared_memory=int(cubin["shared"]),
            )
            for name, kernel in kernels.items()
            for cubin in kernel["cubins"]
        )
        sources = {
            printable(module): printable(sha256)
            for kernel in kernels.values()
            for module, sha256 in kernel["context"]["sources"].items()
        }
        target, *others = parse_targets(posixpath.basename(folder))
        if others:
            raise InputError("damaged-file", "its folder names several GPUs")
        return TritonFolder(folder, target, printable(fields["triton"]), tuple(cubins), sources)

    return _FORMAT.read(path, content, build)
