"""A wheel's name, and what its label promises: `+cu128.sm90`, `+cu12torch2.8cxx11abiTRUE`."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from wheelmill._targets.cuda import CPU, Cuda, cuda_label
from wheelmill._targets.gpus import Arch, Target, best_code
from wheelmill._targets.platform import ANY_PLATFORM, Platform, platforms_of
from wheelmill._targets.toolkits import gpus_named
from wheelmill._targets.wheel_variants import split_label

# What stands in place of a GPU group: all of them, an overridden list, or no GPU code.
ALL, CUSTOM, PURE = "all", "custom", "pure"
# The index from which the installer chooses by itself, and the start of its files' local versions.
AUTO = "auto"
# As a matrix's `label`, it gives wheels with no local version.
NO_LABEL = "none"
_NIGHTLY_DIGITS = len("YYYYMMDDhhmmss")

_CUDA = re.compile(
    r"(?<![a-z])cu(?:da)?_?(?P<major>1[0-9]|[89](?=[0-9]))(?:\.?(?P<minor>[0-9]))?(?![0-9])"
)
_CPU = re.compile(rf"(?<![a-z]){CPU}(?![a-z])")
_GPU = re.compile(r"(?<![b-eg-z])sm([3-9][0-9]|1[0-9]{2})(?![0-9])([af](?![a-rt-z]))?")
_TORCH = re.compile(r"torch([0-9])\.([0-9]{1,2})(?![0-9])")
_CXX11_ABI = re.compile(r"cxx11\.?abi(true|false)")


def cuda_in_name(name: str) -> Cuda | None:
    match = _CUDA.search(name.lower())
    return Cuda(*(int(part) for part in match.groups() if part)) if match else None


def without_cuda_version(name: str) -> str:
    """Equal for libraries that stand side by side, such as x_cuda118.so and x_cuda128.so."""
    return _CUDA.sub("cuda", name.lower())


def torch_label(torch: Version) -> str:
    """Each night's ABI is its own, so its wheel must not take the release's name."""
    night = f".dev{torch.dev}" if torch.is_devrelease else ""
    return f"torch{torch.major}.{torch.minor}{night}"


def group_parts(group: str, targets: Collection[Target]) -> list[str]:
    """What a group's wheel has in its label, and the all-GPU wheel lacks."""
    if group == CUSTOM:
        return [group, *(f"{'ptx' if t.kind == 'ptx' else 'sm'}{t.arch.code}" for t in targets)]
    return [group] if targets and group != ALL else []


@dataclass(frozen=True)
class Label:
    """A local version, ours or anyone's, without a nightly's commit. It may be empty."""

    text: str

    @classmethod
    def of(
        cls, cuda: Cuda | None, group: str, targets: Collection[Target], torch: str | None
    ) -> Self:
        """In our own spelling, which a wheel's record keeps whatever its name says."""
        parts = [cuda_label(cuda), *group_parts(group, targets)]
        return cls(".".join([*parts, torch_label(Version(torch))] if torch else parts))

    @classmethod
    def in_version(cls, version: Version) -> Self:
        local = version.local or ""
        return cls(re.sub(r"\.g[0-9a-f]{7,}$", "", local) if version.is_devrelease else local)

    def added_to(self, version: str, nightly_commit: str | None) -> str:
        if not self.text:
            return version
        return f"{version}+{self}" + (f".g{nightly_commit[:7]}" if nightly_commit else "")

    @property
    def cuda(self) -> Cuda | None:
        return cuda_in_name(self.text)

    @property
    def is_for_cpu(self) -> bool:
        """Of a wheel that is compiled, with no CUDA."""
        return bool(_CPU.search(self.text)) and not self.cuda

    @property
    def without_torch(self) -> str:
        return re.sub(r"\.?torch\d+\.\d+(\.dev\d+)?$", "", self.text)

    @property
    def group(self) -> str:
        return re.sub(r"^cu\d+\.?", "", self.without_torch).split(".")[0] or ALL

    @property
    def names_a_group(self) -> bool:
        """False for an all-GPU wheel, whatever else its label says, as in cu12torch2.8."""
        return bool(self.targets or (re.match(r"cu\d+\.", self.text) and self.group != ALL))

    @property
    def is_publishable(self) -> bool:
        return self.group != CUSTOM

    @property
    def targets(self) -> tuple[Target, ...]:
        """Not always the full list: sm80 names only the first GPU of its group."""
        found = _GPU.findall(self.text)
        return tuple(sorted({Target(Arch.from_number(int(n), suffix)) for n, suffix in found}))

    @property
    def torch(self) -> Version | None:
        match = _TORCH.search(self.text)
        return Version(f"{match[1]}.{match[2]}") if match else None

    @property
    def cxx11_abi(self) -> bool | None:
        match = _CXX11_ABI.search(self.text)
        return match[1] == "true" if match else None

    def gpus_left_out_of(self, code: Collection[Target]) -> list[Arch]:
        """The GPUs that it names, and on which none of that code runs."""
        return [gpu for gpu in gpus_named(self.targets) if not best_code(code, gpu)]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class WheelName:
    name: str  # of the package, normalised
    version: Version
    tags: frozenset[Tag]
    build: int = field(default=0, kw_only=True)  # the number in its build tag
    variant: str | None = field(default=None, kw_only=True)  # the label of a wheel variant

    @staticmethod
    def parse(file: str) -> "WheelName":
        """Raises ValueError for any other file's name."""
        file, variant = split_label(file)
        name, version, build, tags = parse_wheel_filename(file)
        return WheelName(name, version, tags, build=build[0] if build else 0, variant=variant)

    @property
    def release(self) -> Version:
        return Version(self.version.public)

    @property
    def label(self) -> Label:
        return Label.in_version(self.version)

    @property
    def platforms(self) -> tuple[Platform, ...]:
        return platforms_of(self.tags)

    @property
    def is_auto(self) -> bool:
        """Whether it is a copy of another wheel, made for the index `auto`."""
        return self.label.text.split(".")[0] == AUTO

    @property
    def index_name(self) -> str:
        """The index that lists it: cu128-sm90 for +cu128.sm90."""
        if self.is_auto:
            return AUTO
        if self.version.local:
            return re.sub(r"\.(?=[a-z])", "-", self.label.text)
        return PURE if self.platforms == (ANY_PLATFORM,) else "default"

    def is_another_version_of(self, other: "WheelName") -> bool:
        return (self.name, self.label, self.tags) == (other.name, other.label, other.tags)


def wheels_among(files: Iterable[str]) -> dict[str, WheelName]:
    wheels = {}
    for file in files:
        with suppress(ValueError):
            wheels[file] = WheelName.parse(file)
    return wheels


def is_nightly(version: Version) -> bool:
    """One that wheelmill numbered."""
    return len(str(version.dev)) == _NIGHTLY_DIGITS


def expired_nightlies(versions: Iterable[Version], keep: int) -> set[Version]:
    """Of one package's public versions."""
    return set(sorted(set(filter(is_nightly, versions)))[:-keep])
