"""A variant is one planned wheel: a package for a CUDA version, GPUs and a platform, or pure."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._base.git import Commit
from wheelmill._project.package import Identity, Package
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target
from wheelmill._targets.label import ALL, NO_LABEL, PURE, Label, group_parts
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.templates import fill
from wheelmill._targets.toolkits import why_no_cross_toolchain
from wheelmill._targets.versions import cpython_tag, parse_version


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a package's build backend runs with. It is known before the package's name is."""

    package: Package
    python: str
    torch: str | None
    torch_index: str | None = None  # the matrix's, with its placeholders


@dataclass(frozen=True, kw_only=True)
class CompiledSetup(Setup):
    cuda: Cuda | None  # None for the CPU wheel
    targets: tuple[Target, ...]
    glibc: str


@dataclass(frozen=True, kw_only=True)
class _Planned(Setup, ABC):
    identity: Identity
    nightly: Commit | None
    nightly_version: str | None = None
    # Of each package of the matrix: its name, its own version and its nightly's.
    nightlies: tuple[tuple[str, str, str], ...] = ()
    has_sdist: bool = True  # it is the user's to publish, and can have this version

    @property
    def name(self) -> str:
        """The project's own, which its sdist has."""
        return self.identity.name

    @property
    def distribution(self) -> str:
        """The name that the wheel is installed by."""
        return self.name

    @property
    def version(self) -> str:
        """The public version, which the sdist has too."""
        return self.nightly_version or self.identity.version

    def is_made_as(self, name: str, version: Version) -> bool:
        """Whether a backend may give these. A nightly's version can be left to the stamp."""
        versions = (Version(self.version), Version(self.identity.version))
        return name == self.name and version in versions

    @property
    def full_version(self) -> str:
        return self.version

    @property
    @abstractmethod
    def tag(self) -> str: ...

    @property
    def cell(self) -> tuple[str, ...]:
        """Equal for the variants that differ only in their GPUs. One compile may serve them all."""
        cuda = self.cuda if isinstance(self, CompiledSetup) else PURE
        return self.name, str(cuda), self.tag, self.python, str(self.torch)

    @property
    def stem(self) -> str:
        return f"{self.distribution.replace('-', '_')}-{self.full_version}"

    @property
    def wheel(self) -> str:
        return f"{self.stem}-{self.tag}.whl"

    @property
    def sdist(self) -> str:
        return f"{self.name.replace('-', '_')}-{self.version}.tar.gz"


@dataclass(frozen=True, kw_only=True)
class PureVariant(_Planned):
    """A wheel with nothing compiled in it."""

    kind = PURE
    label = spelled_label = Label(PURE)
    platform = ANY_PLATFORM
    targets: ClassVar[tuple[Target, ...]] = ()
    pinned_torches: ClassVar[tuple[str, ...]] = ()
    own_python = pinned_torch = size_budget = None

    @property
    def tag(self) -> str:
        return "py3-none-any"

    def why_not_buildable_on(self, host: Platform) -> str | None:
        return None


@dataclass(frozen=True, kw_only=True)
class CompiledVariant(_Planned, CompiledSetup):
    group: str = ALL
    platform: Platform
    macos: str | None = None  # the oldest that it is for, if it is for a Mac
    size_budget: int | None = None
    # The default is the twin of a labelled wheel that goes to PyPI, with no local version.
    kind: Literal["cuda", "cpu", "default"] = "cuda"
    later_torches: tuple[str, ...] = ()  # the patch releases after `torch` that it also serves
    torch_pin: str | None = None  # the matrix's: exact or minor
    name_template: str | None = None
    label_template: str | None = None

    @property
    def own_python(self) -> str | None:
        """Set where the wheel serves one Python only."""
        return None if self.package.python_tag else self.python

    @property
    def pinned_torch(self) -> str | None:
        return self.torch if self.package.torch_abi == "unstable" else None

    @property
    def pinned_torches(self) -> tuple[str, ...]:
        """Each that it is made for, and must be imported on."""
        return (self.pinned_torch, *self.later_torches) if self.pinned_torch else ()

    @property
    def has_triton(self) -> bool:
        """Triton compiles on Linux alone, and Windows wheels are built on Windows."""
        return bool(self.package.declared.triton and self.cuda) and self.platform.is_linux

    @property
    def label(self) -> Label:
        """What it is, in our own spelling. Its name has `spelled_label`."""
        return Label.of(self.cuda, self.group, self.targets, self.pinned_torch)

    @property
    def spelled_label(self) -> Label:
        if self.label_template is None:
            return self.label
        own = [] if self.label_template.lower() == NO_LABEL else [self._filled(self.label_template)]
        text = ".".join([*own, *group_parts(self.group, self.targets)])
        return Label((text and parse_version(f"0+{text}").local) or "")

    @property
    def distribution(self) -> str:
        return canonicalize_name(self._filled(self.name_template or "{name}"))

    def _filled(self, template: str) -> str:
        return fill(template, self.cuda, self.torch, name=self.name)

    @property
    def full_version(self) -> str:
        if self.kind == "default":
            return self.version
        return self.spelled_label.added_to(self.version, self.nightly.sha if self.nightly else None)

    @property
    def tag(self) -> str:
        python_tag = self.package.python_tag or cpython_tag(self.python)
        return f"{python_tag}-{self.platform.wheel_tag(self.macos or self.glibc)}"

    def why_not_buildable_on(self, host: Platform) -> str | None:
        if host == self.platform or (self.package.is_triton_only and host.is_linux):
            return None
        if self.platform.is_macos:
            return "it needs such a Mac"
        if not self.cuda:
            return "the CPU wheel is not cross-built"
        if reason := why_no_cross_toolchain(self.cuda, host, self.platform):
            return reason
        if self.own_python or (self.torch and not self.package.declared.torch_headers_only):
            return "it cannot be cross-built, as it needs that CPU's own Python or torch to compile"
        return None


Variant = PureVariant | CompiledVariant


def lacks_toolkit_on(host: Platform, setup: Setup) -> bool:
    """Whether its build script may look for a toolkit there, and find none.

    Linux has one for any wheel. Windows has that of its own wheels, and a Mac has none.
    """
    is_wanted = isinstance(setup, CompiledSetup) and setup.cuda
    is_own = isinstance(setup, CompiledVariant) and setup.platform == host
    return bool(is_wanted and setup.package.sdist_needs_toolkit and not (host.is_linux or is_own))
