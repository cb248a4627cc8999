"""One planned wheel, and how it is named."""

import re
from dataclasses import dataclass
from typing import Literal

from wheelmill._project.fields import ALL
from wheelmill._project.package import Package
from wheelmill._targets.gpus import Target
from wheelmill._targets.platform import Platform

CUSTOM = "custom"
PURE = "pure"


def cuda_label(cuda: str) -> str:
    return f"cu{cuda.replace('.', '')}"


def group_of_label(label: str) -> str:
    """The reverse of `Variant.label`, as far as the group."""
    group = re.sub(r"^cu\d+\.?|torch\d+\.\d+$", "", label).split(".")[0]
    return group or ALL


@dataclass(frozen=True)
class Variant:
    """`kind` is cuda for a labelled wheel, default for its twin on PyPI, pure for no device code.

    Only a pure wheel lacks `cuda` and `platform`.
    """

    package: Package
    kind: Literal["cuda", "default", "pure"]
    version: str  # the public version, which the sdist has too
    cuda: str | None
    group: str
    targets: tuple[Target, ...]
    platform: Platform | None
    glibc: str
    python: str  # the interpreter that builds it
    torch: str | None  # the torch that it is compiled against
    size_budget: int | None = None
    nightly_commit: str | None = None

    @property
    def publishable(self) -> bool:
        return self.group != CUSTOM

    @property
    def pinned_torch(self) -> str | None:
        return self.torch if self.cuda and self.package.torch_abi == "unstable" else None

    @property
    def needs_target_python(self) -> bool:
        """Whether compiling runs the target's own Python or torch, as no cross build can."""
        package = self.package
        return not package.python_tag or bool(self.torch and not package.torch_headers_only)

    @property
    def label(self) -> str:
        """Such as cu128, cu128.sm90, cu128.torch2.10 or pure."""
        if not self.cuda:
            return PURE
        parts = [cuda_label(self.cuda)]
        if self.group != ALL:
            parts.append(self.group)
        if self.group == CUSTOM:
            parts += [f"{'ptx' if t.kind == 'ptx' else 'sm'}{t.arch.code}" for t in self.targets]
        if self.pinned_torch:
            parts.append(f"torch{self.pinned_torch.rsplit('.', 1)[0]}")
        return ".".join(parts)

    @property
    def full_version(self) -> str:
        if self.kind != "cuda":
            return self.version
        commit = f".g{self.nightly_commit[:7]}" if self.nightly_commit else ""
        return f"{self.version}+{self.label}{commit}"

    @property
    def tag(self) -> str:
        if not self.platform:
            return "py3-none-any"
        cpython = f"cp{self.python.replace('.', '')}"
        python_tag = self.package.python_tag or f"{cpython}-{cpython}"
        return f"{python_tag}-{self.platform.wheel_tag(self.glibc)}"

    @property
    def wheel(self) -> str:
        return f"{self.package.file_stem}-{self.full_version}-{self.tag}.whl"

    @property
    def sdist(self) -> str:
        return f"{self.package.file_stem}-{self.version}.tar.gz"
