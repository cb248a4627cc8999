"""What a wheel needs of a machine. An index keeps it, so that it can be had without the wheel."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

from packaging.ranges import VersionRange
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.version import Version

from wheelmill._profile.coverage import Coverage, GpuSupport, SupportLevel
from wheelmill._profile.gpu_support import declared_units, own_units
from wheelmill._profile.symbols import torch_use
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import (
    FUTURE_GPU,
    Arch,
    Target,
    best_code,
    format_targets,
    parse_targets,
)
from wheelmill._targets.libraries import cuda_major_of, is_driver, stem
from wheelmill._targets.platform import Platform, platforms_of, tagged_libc
from wheelmill._targets.toolkits import KNOWN_GPUS, driver_for_ptx
from wheelmill._targets.versions import allowed_pythons
from wheelmill._wheel.facts import Facts, Library, is_sample
from wheelmill._wheel.record import GpuException
from wheelmill._wheel.requirements import TorchRange

_NO_SUPPORT = GpuSupport("none")
_LAST_DRIVER_AT_FIRST = 595
_FLAGS = ("torch_is_optional", "compiles_at_run_time", "falls_back_to_jit")
_TOOL = re.compile(r"(?:^|/)(?:nvcc|ptxas)(?:\.exe)?$|libdevice[^/]*\.bc$")
_COMPILER_LIBRARIES = frozenset(("nvrtc", "nvjitlink", "nvvm"))
COMPILER_PACKAGES = re.compile(
    r"nvidia-(?:cuda-nvrtc|cuda-nvcc|nvjitlink|nvvm|cutlass-dsl)(?:-cu\d+)?|"
    r"(?:pytorch-)?triton(?:-windows)?|cuda-tile|numba-cuda|pycuda|cupy(?:-cuda\w+)?"
)
_TOOLKIT_EXTRAS = frozenset(("nvrtc", "nvcc", "nvjitlink", "nvvm", "all"))


@dataclass(frozen=True)
class Profile:
    tags: frozenset[Tag]
    code: tuple[Target, ...] = ()  # the cubins and PTX that it holds
    gpus: Mapping[Arch, GpuSupport] = field(default_factory=dict)
    cuda: Cuda | None = None
    linked_cuda: tuple[int, ...] = ()  # majors of CUDA libraries that torch or the system must have
    brought_cuda: tuple[int, ...] = ()  # majors of those that its own dependencies bring
    links_driver: bool | None = None  # None: the first catalogs kept neither this nor `glibcxx`
    glibc: Version | None = None  # by its symbols, whatever its tags say
    glibcxx: Version | None = None
    python: SpecifierSet | None = None
    torch: tuple[TorchRange, ...] = ()  # as declared, less what is too old for its symbols
    torch_abi: str | None = None  # stable or unstable, where some library calls torch
    torch_is_optional: bool = False  # only an extra names it
    compiles_at_run_time: bool = False  # and none of its own libraries holds a kernel
    falls_back_to_jit: bool = False  # all its code is Triton's, which other GPUs can compile
    # An index does not keep these two. Its entries have them in their tags and in `torch`.
    cpus: tuple[str, ...] = ()
    stable_torch_since: Version | None = None

    @classmethod
    def of(cls, facts: Facts, exceptions: Iterable[GpuException] = ()) -> Self:
        libraries, distribution = facts.libraries, facts.distribution
        units = declared_units(facts, exceptions)
        own = own_units(facts, units)
        is_triton = any(unit.is_triton for unit in own)
        compiles = not is_triton and all(u.is_loose for u in own) and _has_compiler(facts)
        if compiles:
            units = own  # a bundled library of NVIDIA's says nothing of the kernels to come
        code = sorted({target for unit in units for target in unit.fatbin.targets})
        gpus = sorted({*KNOWN_GPUS, *(target.arch.plain for target in code), FUTURE_GPU})
        coverage = Coverage(units)
        toolkits = [toolkit for library in libraries for toolkit in library.toolkits]

        loaded = (name for lib in libraries if lib.role == "shared" for name in lib.needed)
        needed = {name for library in libraries for name in library.needed}
        outside = needed - {library.name for library in libraries}
        majors = tuple(sorted({major for name in outside if (major := cuda_major_of(name))}))
        dependencies = distribution.requirements.names(extras=True) if distribution else ()
        brings_cuda = any(name.startswith(("nvidia", "cuda")) for name in dependencies)

        uses = [torch_use(facts, library) for library in libraries]
        since = max((use.stable_since for use in uses if use.stable_since), default=None)
        is_unstable = any(use.unstable for use in uses)
        is_required = not distribution or distribution.requirements.needs_torch
        return cls(
            tags=distribution.tags if distribution else frozenset(),
            code=tuple(code),
            gpus={gpu: coverage.support(gpu) for gpu in gpus} if code else {},
            cuda=facts.named_cuda or max(toolkits, default=None),
            linked_cuda=() if brings_cuda else majors,
            brought_cuda=majors if brings_cuda else (),
            links_driver=any(map(is_driver, loaded)),
            glibc=newest_symbol_version(libraries, "GLIBC"),
            glibcxx=newest_symbol_version(libraries, "GLIBCXX"),
            python=distribution.requires_python if distribution else None,
            torch=_usable_torch(facts.torch_ranges, None if is_unstable else since),
            torch_abi="unstable" if is_unstable else "stable" if since else None,
            torch_is_optional=bool(facts.torch_ranges) and not is_required,
            compiles_at_run_time=compiles,
            falls_back_to_jit=is_triton,
            cpus=tuple(sorted({library.machine for library in libraries})),
            stable_torch_since=since,
        )

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], tags: frozenset[Tag]) -> Self:
        stored = [key for key in _READERS if fields.get(key) is not None]
        profile = cls(tags, **{key: _READERS[key](fields[key]) for key in stored})
        if profile.links_driver is not None or not profile.cuda:
            return profile
        # The first catalogs gave the last driver in their table for every later toolkit.
        driver = max(_LAST_DRIVER_AT_FIRST, driver_for_ptx(profile.cuda))
        stale = {gpu: s for gpu, s in profile.gpus.items() if s.driver == _LAST_DRIVER_AT_FIRST}
        mended = {gpu: replace(support, driver=driver) for gpu, support in stale.items()}
        return replace(profile, gpus={**profile.gpus, **mended})

    def to_json(self) -> dict[str, object]:
        texts = ("cuda", "glibc", "glibcxx", "python", "torch_abi")
        return {
            "code": format_targets(self.code),
            "gpus": {str(gpu): support.to_json() for gpu, support in self.gpus.items()},
            "linked_cuda": self.linked_cuda,
            "brought_cuda": self.brought_cuda,
            "links_driver": self.links_driver,
            **{key: str(value) for key in texts if (value := getattr(self, key))},
            **({"torch": str(self.torch[0].specifier)} if self.torch else {}),
            **{key: True for key in _FLAGS if getattr(self, key)},
        }

    @property
    def uses_gpu(self) -> bool:
        return bool(self.code) or self.compiles_at_run_time

    @property
    def needs_torch(self) -> bool:
        return bool(self.torch) and not self.torch_is_optional

    @property
    def platforms(self) -> tuple[Platform, ...]:
        return platforms_of(self.tags)

    @property
    def pythons(self) -> VersionRange:
        return allowed_pythons(self.tags, self.python)

    @property
    def oldest_glibc(self) -> Version | None:
        """Installers go by the tag and the loader by the symbols, so the higher is the floor."""
        on_linux = (tag.platform for tag in self.tags if Platform.of_tag(tag.platform).is_linux)
        tagged = min(filter(None, map(tagged_libc, on_linux)), default=None)
        return max(filter(None, (tagged, self.glibc)), default=None)

    @property
    def oldest_driver(self) -> int | None:
        return min(filter(None, (support.driver for support in self.gpus.values())), default=None)

    @property
    def reach(self) -> int:
        """How many kinds of GPU it runs on with machine code, and whether on later ones too."""
        native = sum(support.level == "native" for support in self.gpus.values())
        return 2 * native + (self.support(FUTURE_GPU).level == "ptx")

    def support(self, gpu: Arch) -> GpuSupport:
        if known := self.gpus.get(gpu.plain):
            return known
        # A GPU that was unknown when the wheel was read fares as the code that it would load.
        code = best_code(self.code, gpu)
        if code is None:
            return _NO_SUPPORT
        return self.gpus.get(code.arch.plain if code.kind == "cubin" else FUTURE_GPU, _NO_SUPPORT)


def _usable_torch(declared: Sequence[TorchRange], since: Version | None) -> tuple[TorchRange, ...]:
    if not since:
        return tuple(declared)
    return tuple(
        TorchRange(torch.specifier & f">={since}") if torch.allows_older_than(since) else torch
        for torch in declared or [TorchRange(SpecifierSet())]
    )


def newest_symbol_version(libraries: Iterable[Library], family: str) -> Version | None:
    pattern = re.compile(rf"{family}_([0-9]{{1,4}}(?:\.[0-9]{{1,4}})*)")
    matches = (pattern.fullmatch(name) for lib in libraries for _, name in lib.symbol_versions)
    return max((Version(match[1]) for match in matches if match), default=None)


def _read_support(row: tuple[str, Mapping[str, Any]]) -> tuple[Arch, GpuSupport]:
    gpu, fields = row
    if fields["level"] not in get_args(SupportLevel):
        raise ValueError(f"{fields['level']!r} is no level of support")
    major, minor = map(int, gpu.split("."))
    return Arch(major, minor), GpuSupport(
        fields["level"],
        driver=int(fields.get("driver") or 0) or None,
        driver_for_some=int(fields.get("driver_for_some") or 0) or None,
        has_some_cubins=bool(fields.get("has_some_cubins")),
        for_other_gpus=int(fields.get("for_other_gpus") or 0),
    )


_READERS: dict[str, Callable[[Any], Any]] = {
    "code": lambda text: parse_targets(text) if text else (),
    "gpus": lambda table: dict(map(_read_support, table.items())),
    "cuda": Cuda.parse,
    "torch": lambda text: (TorchRange(SpecifierSet(text)),),
    "python": SpecifierSet,
    "torch_abi": str,
    **dict.fromkeys(("links_driver", *_FLAGS), bool),
    **dict.fromkeys(("linked_cuda", "brought_cuda"), lambda majors: tuple(map(int, majors))),
    **dict.fromkeys(("glibc", "glibcxx"), Version),
}


def has_cuda_sources(facts: Facts) -> bool:
    return any(not is_sample(path) for path in facts.cuda_includes)


def has_compiler_or_sources(facts: Facts) -> bool:
    return has_cuda_sources(facts) or _has_compiler(facts)


def _has_compiler(facts: Facts) -> bool:
    """Sources alone are no sign of one, since many wheels ship those that they were built from."""
    if any(_TOOL.search(path) and not is_sample(path) for path in facts.files):
        return True
    builders = (file.path for file in facts.python_files if file.builds_sources)
    runs = any(not is_sample(path) and not path.endswith("setup.py") for path in builders)
    if runs and has_cuda_sources(facts):
        return True
    if any(stem(name) in _COMPILER_LIBRARIES for each in facts.libraries for name in each.needed):
        return True
    if any(file.compiles_kernels and not is_sample(file.path) for file in facts.python_files):
        return True
    if not facts.distribution:
        return False
    required = facts.distribution.requirements
    if not _TOOLKIT_EXTRAS.isdisjoint(required.extras_of("cuda-toolkit")):
        return True
    return any(map(COMPILER_PACKAGES.fullmatch, required.names(extras=False)))
