"""What a distribution's dependencies allow."""

import re
from dataclasses import dataclass
from functools import reduce
from operator import and_

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelmill._wheel.facts import Distribution

_EXTRA = re.compile(r"\bextra\b")
_PYTHONS = [f"3.{minor}" for minor in range(8, 20)]
_SYSTEMS = {"win": ("win32", "Windows", "nt"), "macosx": ("darwin", "Darwin", "posix")}
_TORCH_VERSIONS = [
    Version(f"{major}.{minor}.{patch}")
    for major in (1, 2, 3)
    for minor in range(40)
    for patch in range(3)
]


@dataclass(frozen=True)
class TorchRange:
    specifier: SpecifierSet
    allowed: tuple[Version, ...]  # a sample that includes both ends, oldest first

    def __str__(self) -> str:
        return f"torch{self.specifier}" if self.specifier else "any torch"

    @property
    def series(self) -> tuple[tuple[int, int], ...]:
        return tuple(sorted({(version.major, version.minor) for version in self.allowed}))

    @property
    def is_pinned(self) -> bool:
        return len({version.base_version for version in self.allowed}) == 1


def is_extra(requirement: Requirement) -> bool:
    return _EXTRA.search(str(requirement.marker or "")) is not None


def dependency_names(distribution: Distribution | None, *, extras: bool) -> set[str]:
    requirements = distribution.requirements if distribution else ()
    return {canonicalize_name(r.name) for r in requirements if extras or not is_extra(r)}


def torch_ranges(distribution: Distribution) -> list[TorchRange]:
    """One range for each way that markers can fall on the wheel's platform."""
    torches = [r for r in distribution.requirements if canonicalize_name(r.name) == "torch"]
    required = [requirement for requirement in torches if not is_extra(requirement)]
    choices = [
        [r.specifier for r in required if _applies(r, environment)]
        for environment in _environments(distribution)
    ]
    specifiers = [reduce(and_, choice) for choice in choices if choice]
    if not required:
        specifiers = [requirement.specifier for requirement in torches]
    return [_sample(specifier) for specifier in dict.fromkeys(specifiers)]


def _sample(specifier: SpecifierSet) -> TorchRange:
    versions = set(_TORCH_VERSIONS)
    for clause in specifier:
        try:
            versions.add(Version(clause.version.removesuffix(".*")))
        except InvalidVersion:
            continue
    allowed = sorted(specifier.filter(versions, prereleases=True))
    return TorchRange(specifier, tuple(allowed))


def _applies(requirement: Requirement, environment: dict[str, str]) -> bool:
    try:
        return requirement.marker is None or requirement.marker.evaluate(environment)
    except (UndefinedComparison, UndefinedEnvironmentName, InvalidVersion):
        return True


def _environments(distribution: Distribution) -> list[dict[str, str]]:
    platform = min((tag.platform for tag in distribution.tags), default="any")
    system = _SYSTEMS.get(platform.partition("_")[0], ("linux", "Linux", "posix"))
    machine = "AMD64" if platform == "win_amd64" else machine_of(platform) or "x86_64"
    exact = {f"3.{t.interpreter[3:]}" for t in distribution.tags if t.abi.startswith("cp3")}
    return [
        dict(zip(("sys_platform", "platform_system", "os_name"), system, strict=True))
        | {"platform_machine": machine, "python_version": v, "python_full_version": f"{v}.0"}
        for v in sorted(exact) or (distribution.requires_python or SpecifierSet()).filter(_PYTHONS)
    ]


def machine_of(platform: str) -> str | None:
    """The CPU of a Linux or Windows platform tag, as Linux spells it."""
    if match := re.fullmatch(r"(?:many|musl)?linux(?:_\d+_\d+|\d+)?_(.+)", platform):
        return match[1]
    return {"win_amd64": "x86_64", "win_arm64": "aarch64", "win32": "i686"}.get(platform)
