"""What a wheel or a project requires: which torch, and which modules that brings."""

import operator
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.ranges import VersionRange
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelmill._targets.libraries import is_nvidias_package
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import RUNNING_PYTHON, pythons_in, series

_MARKERS = ("sys_platform", "platform_system", "os_name")
_MARKERS_OF = {"windows": ("win32", "Windows", "nt"), "macos": ("darwin", "Darwin", "posix")}
_FOR_DEVELOPERS = re.compile(r'extra == "(dev(el(op(ment)?)?)?|test(s|ing)?|docs?|lint)"')
# Where the name to import is not the name to install. The usual choice comes first.
_REQUIREMENTS_OF_MODULE = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python opencv-python-headless",
    "git": "gitpython",
    "google": "protobuf",
    "pil": "pillow",
    "pkg_resources": "setuptools<81",
    "pynvml": "nvidia-ml-py nvidia-ml-py3",
    "skbuild": "scikit-build",
    "tvm_ffi": "apache-tvm-ffi",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
    "_cffi_backend": "cffi",
}
# What projects often import and do not declare, and whose package has the module's name.
_WELL_KNOWN_MODULES = (
    "einops h5py imageio matplotlib numba pandas plyfile safetensors timm torch torchaudio "
    "torchvision transformers trimesh triton "
    "cffi cmake cmake_build_extension cython distro jinja2 mako nanobind ninja numpy packaging "
    "pkgconfig psutil pybind11 pycparser pyparsing pythran requests scipy semver setuptools_rust "
    "setuptools_scm six sympy toml tomli tomlkit tqdm typing_extensions versioneer wheel pip"
)
# In some supported Python, though perhaps not in this one.
_OTHER_STANDARD_MODULES = (
    "aifc annotationlib asynchat asyncore audioop cgi cgitb chunk compression crypt distutils imp "
    "imghdr lib2to3 mailcap msilib nis nntplib ossaudiodev pipes profiling smtpd sndhdr spwd sunau "
    "telnetlib test uu xdrlib __main__"
)
STANDARD_MODULES = sys.stdlib_module_names | frozenset(_OTHER_STANDARD_MODULES.split())

# Distributions whose modules are all known, their own dependencies' included.
_ALL_MODULES_OF = {
    "torch": "torch torchgen functorch triton cuda nvidia filelock fsspec jinja2 markupsafe mpmath "
    "networkx setuptools sympy typing_extensions",
    "triton": "triton setuptools",
    "numpy": "numpy",
    "scipy": "scipy numpy",
    "einops": "einops",
    "ninja": "ninja",
    "packaging": "packaging",
    "pillow": "pil",
    "psutil": "psutil",
    "pyyaml": "yaml",
    "setuptools": "setuptools pkg_resources",
    "tqdm": "tqdm colorama",
    "typing-extensions": "typing_extensions",
}
_FAMILIAR_MODULES = set(" ".join(_ALL_MODULES_OF.values()).split()) - {"cuda", "nvidia"}
_FAMILIAR_MODULES |= {"attr", "attrs", "cffi", "_cffi_backend"}
_FAMILIAR_MODULES |= {"click", "pydantic", "requests", "six"}


@dataclass(frozen=True)
class TorchRange:
    specifier: SpecifierSet

    def __str__(self) -> str:
        return f"torch{self.specifier}" if self.specifier else "any torch"

    @property
    def versions(self) -> VersionRange:
        return self.specifier.to_range()

    @property
    def named(self) -> list[Version]:
        """The versions that its clauses mention."""
        named = []
        for clause in self.specifier:
            with suppress(InvalidVersion):  # `===` takes any text
                named.append(Version(clause.version.removesuffix(".*")))
        return named

    @property
    def pin(self) -> str | None:
        """The one release that it allows, such as 2.10.0, or the one nightly."""
        for named in self.named:
            if named.is_devrelease and self.versions.is_subset(_only(named.public)):
                return named.public
        releases = (f"{version.major}.{version.minor}.{version.micro}" for version in self.named)
        return next(filter(self._lies_within, releases), None)

    @property
    def is_one_series(self) -> bool:
        return any(self._lies_within(f"{named.major}.{named.minor}") for named in self.named)

    def allows_older_than(self, version: Version) -> bool:
        return not self.versions.is_disjoint(SpecifierSet(f"<{version}").to_range())

    def _lies_within(self, prefix: str) -> bool:
        return not self.versions.is_empty and self.versions.is_subset(series(prefix))


@dataclass(frozen=True)
class Requirements:
    """`platform` and `pythons` say where they are installed, which their markers may ask."""

    all: tuple[Requirement, ...]
    platform: Platform
    pythons: VersionRange

    def names(self, *, extras: bool) -> set[str]:
        return {canonicalize_name(r.name) for r in self.all if extras or not _is_extra(r)}

    def extras_of(self, name: str) -> set[str]:
        """The extras of that distribution which installing always brings."""
        named = (r for r in self.all if canonicalize_name(r.name) == name and not _is_extra(r))
        return {extra for requirement in named for extra in requirement.extras}

    @property
    def needs_torch(self) -> bool:
        return "torch" in self.names(extras=False)

    @cached_property
    def torch(self) -> tuple[TorchRange, ...]:
        """One range for each way that markers can fall. Extras count if only they name torch."""
        torches = list(filter(names_torch, self.all))
        specifiers = [requirement.specifier for requirement in torches]
        if required := [requirement for requirement in torches if not _is_extra(requirement)]:
            choices = (
                [r.specifier for r in required if self._applies(r, python)]
                for python in pythons_in(self.pythons)
            )
            specifiers = [reduce(operator.and_, choice) for choice in choices if choice]
        return tuple(map(TorchRange, dict.fromkeys(specifiers)))

    @property
    def required(self) -> list[Requirement]:
        """Those that installing brings under the oldest Python that is allowed."""
        oldest = next(iter(pythons_in(self.pythons)), RUNNING_PYTHON)
        return [r for r in self.all if not _is_extra(r) and self._applies(r, oldest)]

    def left_out_on(self, platform: Platform, python: str) -> set[str]:
        """The names that users there do without: those of other systems, and of their extras."""
        there = replace(self, platform=platform)
        brought = (r for r in self.all if not _is_extra(r) and there._applies(r, python))
        for_users = (r for r in self.all if not _FOR_DEVELOPERS.search(str(r.marker)))
        names: set[str] = {canonicalize_name(r.name) for r in for_users}
        return names - {canonicalize_name(r.name) for r in brought}

    def _applies(self, requirement: Requirement, python: str) -> bool:
        system = _MARKERS_OF.get(self.platform.system, ("linux", "Linux", "posix"))
        machine = self.platform.machine or "x86_64"
        environment = dict(zip(_MARKERS, system, strict=True))
        environment["platform_machine"] = machine.upper() if system[0] == "win32" else machine
        environment |= {"python_version": python, "python_full_version": f"{python}.0"}
        try:
            return requirement.marker is None or requirement.marker.evaluate(environment)
        except (UndefinedComparison, UndefinedEnvironmentName, InvalidVersion):
            return True


def _only(version: str) -> VersionRange:
    return SpecifierSet(f"=={version}").to_range()


def requirement_for(module: str) -> str:
    """What most likely installs that top-level module."""
    return _REQUIREMENTS_OF_MODULE.get(module.lower(), module).split()[0]


def is_well_known(module: str) -> bool:
    """Whether `requirement_for` is more than a guess."""
    return module.lower() in (*_WELL_KNOWN_MODULES.split(), *_REQUIREMENTS_OF_MODULE)


def names_torch(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "torch"


def without_torch(texts: Iterable[str]) -> tuple[str, ...]:
    """Build requirements as they were typed. The matrix chooses torch."""
    return tuple(text for text in texts if not names_torch(Requirement(text)))


def _is_extra(requirement: Requirement) -> bool:
    return re.search(r"\bextra\b", str(requirement.marker or "")) is not None


def is_provided(module: str, dependencies: Iterable[str]) -> bool:
    module = module.lower()
    word = module.strip("_").replace("_", "-")
    usual = {Requirement(text).name for text in _REQUIREMENTS_OF_MODULE.get(module, "").split()}
    for name in dependencies:
        is_known = name in usual or module in _ALL_MODULES_OF.get(name, "").split()
        # python-dateutil, nvidia-cutlass-dsl, pyzmq, grpcio
        by_name = f"-{word}-" in f"-{name}-" or name in (f"py{word}", f"{word}io", f"{word}py")
        if is_known or (by_name and name not in _ALL_MODULES_OF):
            return True
    return False


def is_familiar(module: str) -> bool:
    """Whether it is known to load no libraries for others to use, or else just torch's."""
    return module in STANDARD_MODULES or module.lower() in _FAMILIAR_MODULES


def are_all_known(dependencies: Iterable[str]) -> bool:
    """Whether no module or library can arrive unseen, as by a dependency's dependency."""
    return all(name in _ALL_MODULES_OF or is_nvidias_package(name) for name in dependencies)
