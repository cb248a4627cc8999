"""What reading finds. Paths are as the wheel spells them, with control characters escaped."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target
from wheelmill._targets.label import Label, WheelName, cuda_in_name
from wheelmill._wheel.record import BuildRecord
from wheelmill._wheel.requirements import Requirements, TorchRange

Compression = Literal["lz4", "zstd"]
_DATA_FOLDER = re.compile(r"^[^/]+\.data/(?:purelib|platlib)/")


def installed_path(path: str) -> str:
    """Where an installer puts a member, relative to site-packages."""
    return _DATA_FOLDER.sub("", path)


@dataclass(frozen=True)
class Image:
    """One cubin or PTX in a fatbin. Kernel names are mangled, and include device functions."""

    target: Target
    size: int  # as stored in the library
    toolkit: Cuda | None
    compression: Compression | None = None
    kernels: frozenset[str] = frozenset()  # of PTX, only where the fatbin has no cubin
    empty_kernels: frozenset[str] = frozenset()
    is_debug: bool = False  # compiled with -G
    stated_target: Target | None = None  # what the code itself says, if not its entry's `target`

    @property
    def arch_name(self) -> str:
        return f"sm_{self.target.arch.code}"


@dataclass(frozen=True)
class Fatbin:
    """The device code of one source file, or of one device link."""

    images: tuple[Image, ...]
    source: str | None = None
    unknown_entries: tuple[str, ...] = ()
    checksum: str | None = None  # size and CRC-32 of the stored bytes

    @cached_property
    def targets(self) -> frozenset[Target]:
        return frozenset(image.target for image in self.images)

    @cached_property
    def kernels(self) -> frozenset[str]:
        return frozenset().union(*(image.kernels for image in self.images))


@dataclass(frozen=True)
class Library:
    """An ELF or PE file for a CPU."""

    path: str
    format: Literal["elf", "pe"]
    role: Literal["shared", "executable", "object"]
    machine: str  # as platform tags spell it on Linux
    size: int
    fatbins: tuple[Fatbin, ...] = ()
    soname: str | None = None
    needed: tuple[str, ...] = ()  # loaded with it; delay-loaded DLLs are not
    rpaths: tuple[str, ...] = ()
    stack: Literal["fixed", "executable", "unmarked"] = "fixed"
    symbol_versions: tuple[tuple[str, str], ...] = ()  # ("libc.so.6", "GLIBC_2.17")
    imports: frozenset[str] = frozenset()  # symbols that must resolve; weak ones need not
    exports: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(image for fatbin in self.fatbins for image in fatbin.images)

    @property
    def toolkits(self) -> tuple[Cuda, ...]:
        """What made the device code. Several toolkits share a PTX version, so cubins come first."""
        by_fatbin = (
            [image for image in fatbin.images if image.target.kind == "cubin"] or fatbin.images
            for fatbin in self.fatbins
        )
        return tuple(sorted({i.toolkit for images in by_fatbin for i in images if i.toolkit}))

    @cached_property
    def is_extension_module(self) -> bool:
        return any(name.startswith(("PyInit_", "PyModExport_")) for name in self.exports)


@dataclass(frozen=True)
class LooseCode:
    """A cubin, PTX or fatbin in a file of its own, which the package must load itself."""

    path: str
    size: int
    fatbins: tuple[Fatbin, ...]  # a lone cubin or PTX counts as a fatbin with one image


@dataclass(frozen=True)
class Unread:
    """A file that may hold code, and why it was not read."""

    path: str
    reason: str
    is_library: bool = False  # a loader may load it, so the checks on libraries are incomplete


@dataclass(frozen=True)
class Import:
    """An import that runs whenever its module does: not guarded, conditional or in a function."""

    module: str  # absolute
    names: tuple[str, ...]
    line: int


@dataclass(frozen=True)
class PythonFile:
    path: str
    imports: tuple[Import, ...] = ()
    syntax_error: str | None = None
    looks_newer: bool = False  # the error is on what may be a later Python's syntax
    is_read: bool = True  # False past the size limit


@dataclass(frozen=True)
class File:
    size: int
    hash: str  # as RECORD spells it, by the algorithm that RECORD names


@dataclass(frozen=True)
class Distribution(WheelName):
    """What a distribution says of itself. Identity comes from the file name, where there is one."""

    requirements: Requirements
    dist_info: str | None
    dist_info_count: int = 1
    metadata_name: str | None = None
    metadata_version: str | None = None
    summary: str | None = None
    wheel_tags: frozenset[Tag] = frozenset()
    requires_python: SpecifierSet | None = None
    invalid_fields: tuple[str, ...] = ()
    manifest: Mapping[str, tuple[str, str]] | None = None  # the file RECORD: path -> (hash, size)


@dataclass(frozen=True)
class Facts:
    name: str
    kind: Literal["wheel", "library", "folder", "installed"]
    size: int  # of the file, or of all files in a folder
    files: Mapping[str, File] = field(default_factory=dict)
    libraries: tuple[Library, ...] = ()
    loose_code: tuple[LooseCode, ...] = ()
    python_files: tuple[PythonFile, ...] = ()
    unread: tuple[Unread, ...] = ()
    distribution: Distribution | None = None
    record: BuildRecord | None = None

    @property
    def fatbin_hashes(self) -> dict[str, tuple[str | None, ...]]:
        return {
            library.path: tuple(fatbin.checksum for fatbin in library.fatbins)
            for library in self.libraries
            if library.fatbins
        }

    @cached_property
    def exports(self) -> frozenset[str]:
        """The symbols that its libraries can take from one another."""
        return frozenset().union(*(library.exports for library in self.libraries))

    @property
    def label(self) -> Label:
        return self.distribution.label if self.distribution else Label("")

    @property
    def named_cuda(self) -> Cuda | None:
        """By the label, or by the package's name, as in cupy-cuda12x."""
        if not self.distribution:
            return None
        return self.label.cuda or cuda_in_name(self.distribution.name)

    @property
    def torch_ranges(self) -> tuple[TorchRange, ...]:
        return self.distribution.requirements.torch if self.distribution else ()

    @cached_property
    def modules(self) -> Mapping[str, str]:
        """The path of each importable module, by its dotted name."""
        extensions = [library.path for library in self.libraries if library.is_extension_module]
        paths = [*(file.path for file in self.python_files), *extensions]
        return {name: path for path in paths if (name := module_name(path))}


def module_name(path: str) -> str | None:
    *packages, file_name = installed_path(path).split("/")
    stem = file_name.partition(".")[0]
    if file_name.endswith(".py") and file_name != f"{stem}.py":
        return None
    parts = packages if stem == "__init__" else [*packages, stem]
    return ".".join(parts) if parts and all(part.isidentifier() for part in parts) else None
