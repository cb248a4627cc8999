"""A variant is one planned wheel: a package for a CUDA version, GPUs and a platform, or pure."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import ClassVar, Literal

from wheelmill._base.git import Commit
from wheelmill._project.package import Identity, Package
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target
from wheelmill._targets.label import ALL, PURE, Label
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.toolkits import why_no_cross_toolchain
from wheelmill._targets.versions import cpython_tag


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a package's build backend runs with. It is known before the package's name is."""

    package: Package
    python: str
    torch: str | None
    torch_index: str | None = None  # the matrix's, with its placeholders


@dataclass(frozen=True, kw_only=True)
class CudaSetup(Setup):
    cuda: Cuda
    targets: tuple[Target, ...]
    glibc: str


@dataclass(frozen=True, kw_only=True)
class _Planned(Setup, ABC):
    identity: Identity
    nightly: Commit | None

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def version(self) -> str:
        """The public version, which the sdist has too."""
        if not self.nightly:
            return self.identity.version
        # The commit's time, not the clock's, so that every machine plans the same names.
        stamp = datetime.fromtimestamp(self.nightly.timestamp, UTC).strftime("%Y%m%d%H%M%S")
        return f"{self.identity.version.split('.dev')[0]}.dev{stamp}"

    @property
    def full_version(self) -> str:
        return self.version

    @property
    @abstractmethod
    def tag(self) -> str: ...

    @property
    def cell(self) -> tuple[str, ...]:
        """Equal for the variants that differ only in their GPUs. One compile may serve them all."""
        cuda = self.cuda if isinstance(self, CudaSetup) else None
        return self.name, str(cuda), self.tag, self.python, str(self.torch)

    @property
    def wheel(self) -> str:
        return f"{self.identity.file_stem}-{self.full_version}-{self.tag}.whl"

    @property
    def sdist(self) -> str:
        return f"{self.identity.file_stem}-{self.version}.tar.gz"


@dataclass(frozen=True, kw_only=True)
class PureVariant(_Planned):
    """A wheel with nothing compiled in it."""

    kind = PURE
    label = Label(PURE)
    platform = ANY_PLATFORM
    targets: ClassVar[tuple[Target, ...]] = ()
    own_python = pinned_torch = size_budget = None

    @property
    def tag(self) -> str:
        return "py3-none-any"

    def why_not_buildable_on(self, host: Platform) -> str | None:
        return None


@dataclass(frozen=True, kw_only=True)
class CudaVariant(_Planned, CudaSetup):
    group: str = ALL
    platform: Platform
    size_budget: int | None = None
    # The default is the twin of a labelled wheel that goes to PyPI, with no local version.
    kind: Literal["cuda", "default"] = "cuda"

    @property
    def own_python(self) -> str | None:
        """Set where the wheel serves one Python only."""
        return None if self.package.python_tag else self.python

    @property
    def pinned_torch(self) -> str | None:
        return self.torch if self.package.torch_abi == "unstable" else None

    @property
    def has_triton(self) -> bool:
        """Triton compiles on Linux alone, and Windows wheels are built on Windows."""
        return bool(self.package.declared.triton) and self.platform.is_linux

    @property
    def label(self) -> Label:
        return Label.of(self.cuda, self.group, self.targets, self.pinned_torch)

    @property
    def full_version(self) -> str:
        if self.kind == "default":
            return self.version
        return self.label.added_to(self.version, self.nightly.sha if self.nightly else None)

    @property
    def tag(self) -> str:
        python_tag = self.package.python_tag or cpython_tag(self.python)
        return f"{python_tag}-{self.platform.wheel_tag(self.glibc)}"

    def why_not_buildable_on(self, host: Platform) -> str | None:
        if host == self.platform or (self.package.is_triton_only and host.is_linux):
            return None
        if reason := why_no_cross_toolchain(self.cuda, host, self.platform):
            return reason
        if self.own_python or (self.torch and not self.package.declared.torch_headers_only):
            return "it cannot be cross-built, as it needs that CPU's own Python or torch to compile"
        return None


Variant = PureVariant | CudaVariant
