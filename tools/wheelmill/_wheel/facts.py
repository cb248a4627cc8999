"""What reading finds. Paths are as the wheel spells them, with control characters escaped."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target
from wheelmill._targets.label import Label, WheelName, cuda_in_name
from wheelmill._targets.libraries import is_toolkit
from wheelmill._targets.platform import Platform
from wheelmill._targets.wheel_variants import Properties
from wheelmill._wheel.record import BuildRecord
from wheelmill._wheel.requirements import Requirements, TorchRange

Compression = Literal["lz4", "zstd"]
# The sections with a library's fatbins. The second has what -rdc leaves: the device link's input.
LOADED_CODE, RELOCATABLE_CODE = ".nv_fatbin", "__nv_relfatbin"
_DATA_FOLDER = re.compile(r"^[^/]+\.data/(?:purelib|platlib)/")
_ORIGIN = re.compile(r"\$ORIGIN|\$\{ORIGIN\}")
SAMPLE_FOLDER = re.compile(r"_?tests?|test[-_]?data|fixtures|examples?|samples")


def is_sample(path: str) -> bool:
    """Shipped for tests or for readers, so the package's users do not depend on it."""
    return any(map(SAMPLE_FOLDER.fullmatch, path.split("/")[:-1]))


def is_for_import(path: str) -> bool:
    """A template is there for users, but need not be valid Python."""
    return not is_sample(path) and not re.search(r"(^|/)templates?/", path)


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
    is_relocatable: bool = False  # it stands for the PTX of the files that were linked with -rdc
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
    has_runpath: bool = False  # `rpaths` is a RUNPATH, which its own needs do not inherit
    stack: Literal["fixed", "executable", "unmarked"] = "fixed"
    largest_page: int | None = None  # in bytes, of a system on which its segments can be mapped
    is_off_alignment: bool = False  # a segment does not keep the alignment that it states
    static_tls: int = 0  # bytes of thread-local data that must fit into the loader's reserve
    needed_x86_level: int = 1  # as in x86-64-v3, by the notes that a linker leaves
    uses_avx512: bool = False  # by such a note, or in its plain code
    is_avx_throughout: bool = False  # its plain code uses AVX, and not just some chosen functions
    amd_gpus: tuple[str, ...] = ()  # those that its HIP code is for, such as gfx942
    symbol_versions: tuple[tuple[str, str], ...] = ()  # ("libc.so.6", "GLIBC_2.17")
    imports: frozenset[str] = frozenset()  # symbols that must resolve; weak ones need not
    exports: frozenset[str] = frozenset()
    import_sources: Mapping[str, str] = field(default_factory=dict)  # of a DLL's, or versioned ones
    import_versions: Mapping[str, str] = field(default_factory=dict)
    versioned_exports: frozenset[tuple[str, str]] = frozenset()  # ("shm_open", "GLIBC_2.34")
    defined_versions: frozenset[str] = frozenset()
    opened_names: frozenset[str] = frozenset()  # libraries that it names, if it calls dlopen
    numpy_major: int | None = None  # of the NumPy whose C API it was compiled against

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

    def suits(self, platform: Platform) -> bool:
        return (self.format, self.machine) == (platform.library_format, platform.cpu)

    def search_path(self, origin: str) -> list[str]:
        """Its RPATH or RUNPATH, where its own folder is `origin`."""
        folders = (_ORIGIN.sub(lambda _: origin, folder) for folder in self.rpaths)
        return [posixpath.normpath(folder) for folder in folders if folder.startswith("/")]

    @cached_property
    def is_extension_module(self) -> bool:
        return any(name.startswith(("PyInit_", "PyModExport_")) for name in self.exports)

    @property
    def has_own_init_function(self) -> bool:
        name = (module_name(self.path) or "").rpartition(".")[2]
        starts = ("PyInit_", "PyModExport_", "init")
        # Python spells any other name in Punycode.
        return not name.isascii() or any(f"{start}{name}" in self.exports for start in starts)

    @property
    def is_meant_for_import(self) -> bool:
        """One with no ABI tag and another name's init function is there to be opened by path."""
        return self.is_extension_module and (self.has_own_init_function or self.name.count(".") > 1)


def is_bundled(library: Library) -> bool:
    """Built by somebody else, and copied in."""
    return is_toolkit(library.name) or library.path.partition("/")[0].endswith(".libs")


@dataclass(frozen=True)
class LooseCode:
    """A cubin, PTX or fatbin in a file of its own, which the package must load itself."""

    path: str
    size: int
    fatbins: tuple[Fatbin, ...]  # a lone cubin or PTX counts as a fatbin with one image


@dataclass(frozen=True)
class TritonCubin:
    """One launch of a Triton kernel, as a manifest lists it."""

    kernel: str  # such as package.module:name
    path: str
    entry: str
    sha256: str
    shared_memory: int
    code: Image | None = None  # what the file really holds


@dataclass(frozen=True)
class TritonFolder:
    """The precompiled Triton kernels for one target."""

    path: str
    target: Target
    triton: str  # the version that compiled them
    cubins: tuple[TritonCubin, ...]
    sources: Mapping[str, str]  # the SHA-256 of each module that they were compiled from


@dataclass(frozen=True)
class Unread:
    """A file that may hold code, and why it was not read."""

    path: str
    reason: str
    is_library: bool = False  # a loader may load it, so the checks on libraries are incomplete
    is_placeholder: bool = False  # text that a checkout or an archive left in a library's place


# Among a step's words: what it loads cannot be told, and the path starts from the package's own.
ANYTHING, HERE = "*", "__file__"
LAZY_BINDING, GLOBAL_SCOPE = "RTLD_LAZY", "RTLD_GLOBAL"
# ctypes is told where to seek a DLL's needs, and the folder that is added is one of PATH.
OWN_SEARCH, ON_PATH = "winmode", "PATH"
LOAD_FLAGS = frozenset([LAZY_BINDING, GLOBAL_SCOPE, OWN_SEARCH])


# It imports a module, loads a library, runs a program, or adds a folder to the search for DLLs.
StepKind = Literal["import", "load", "run", "search"]


class Certainty(IntEnum):
    GUARDED = 0  # its failure is caught, and nothing is seen to raise later for it
    MAYBE = 1  # under a condition
    ALWAYS = 2


@dataclass(frozen=True)
class Step:
    """One thing that importing a package does."""

    kind: StepKind
    words: frozenset[str]  # the module's absolute name, or the strings that reach the call
    certainty: Certainty
    path: str  # of the Python file
    line: int
    is_literal: bool = False  # a load of one string, as it stands in the call
    is_doubtful: bool = False  # an import of a name that a `__getattr__` may supply
    owner: str = ""  # of a load with no arguments, the package whose function it is


@dataclass(frozen=True)
class Mention:
    """A statement that names a library or a module, whether or not any import comes to it."""

    path: str
    is_guarded: bool
    users: frozenset[str]  # the files that may run it: those that name the function around it


@dataclass(frozen=True)
class PythonFile:
    path: str
    load_words: frozenset[str] = frozenset()  # the words in its strings, if it may load a library
    source_names: frozenset[str] = frozenset()  # C++ and CUDA files that it seems to look for
    top_imports: frozenset[str] = frozenset()  # modules that seem to be imported at its margin
    adds_folders: bool = False  # to sys.path
    sets_modes: bool = False  # it mentions chmod
    compiles_kernels: bool = False  # it mentions a compiler that works at run time
    builds_sources: bool = False  # it calls one that takes CUDA files
    makes_modules: bool = False  # it may supply modules that are no files where they belong


@dataclass(frozen=True)
class Unparsed:
    path: str
    syntax_error: str | None = None  # None if the file is too large or too deeply nested
    looks_newer: bool = False  # the error is on what may be a later Python's syntax


@dataclass(frozen=True)
class Installation:
    """The libraries that are really there, around an installed distribution."""

    site: str
    library_path: tuple[str, ...]  # LD_LIBRARY_PATH
    system_folders: tuple[str, ...]
    libraries: tuple[Library, ...]  # with absolute paths, and without their device code
    numpy_major: int | None


@dataclass(frozen=True)
class File:
    size: int
    hash: str  # as RECORD spells it, by its algorithm
    is_executable: bool = False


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
    commands: tuple[str, ...] = ()  # the modules that its scripts start from
    # What its variant.json says, or else why that cannot be read.
    stated_variant: str | None = None
    variant_properties: Properties | None = None
    variant_fault: str | None = None


Kind = Literal["wheel", "library", "folder", "installed"]


@dataclass(frozen=True)
class Facts:
    name: str
    kind: Kind
    size: int  # of the file, or of all files in a folder
    files: Mapping[str, File] = field(default_factory=dict)
    libraries: tuple[Library, ...] = ()
    loose_code: tuple[LooseCode, ...] = ()
    triton: tuple[TritonFolder, ...] = ()  # their cubins are not among `loose_code`
    python_files: tuple[PythonFile, ...] = ()
    # These four parse Python, which most questions do not need.
    follow_imports: Callable[[], Mapping[str, tuple[Step, ...]]] = field(
        default=dict, compare=False
    )
    unparsed: Callable[[], Sequence[Unparsed]] = field(default=tuple, compare=False)
    mentions: Callable[[str], Sequence[Mention]] = field(default=lambda _: (), compare=False)
    certain_imports: Callable[[str], Sequence[Step]] = field(default=lambda _: (), compare=False)
    cuda_includes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by source file
    installation: Installation | None = None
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
        """All that its name promises: a wheel variant's label, and its local version.

        The record says what a matrix's own spelling means, as long as the name still has that.
        """
        record, distribution = self.record, self.distribution
        if record and distribution and record.spelled_label == distribution.label:
            return record.label
        names = (
            (self.distribution.variant, self.distribution.label.text) if self.distribution else ()
        )
        return Label(".".join(filter(None, names)))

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
        extensions = [library.path for library in self.libraries if library.is_meant_for_import]
        paths = [*(file.path for file in self.python_files), *extensions]
        return {name: path for path in paths if (name := module_name(path))}

    @property
    def unread_libraries(self) -> list[str]:
        """Each with the reason, for a message."""
        return [f"{file.path} ({file.reason})" for file in self.unread if file.is_library]

    @property
    def runs_at_start(self) -> bool:
        """Whether it has a .pth file, which can run code and add folders before any import."""
        return any(path.endswith(".pth") and "/" not in installed_path(path) for path in self.files)

    @property
    def traces(self) -> Mapping[str, tuple[Step, ...]]:
        """By each outermost module, and each command's, what importing it does, in order."""
        return self.follow_imports()

    @cached_property
    def main_modules(self) -> list[str]:
        """Those that are named most like the distribution, or else its outermost packages."""
        name = self.distribution.name if self.distribution else ""
        exact = [module for module in self.traces if canonicalize_name(module) == name]
        outermost = [m for m in self.traces if self.traces.keys().isdisjoint(parents_of(m))]
        alike = [m for m in outermost if name.startswith(f"{canonicalize_name(m)}-")]
        likely = [m for m in outermost if "__init__" in self.modules.get(m, "") or m in name]
        return exact or alike or likely or outermost

    @property
    def main_traces(self) -> list[tuple[Step, ...]]:
        return [self.traces[module] for module in self.main_modules]

    @cached_property
    def run_by_import(self) -> frozenset[str]:
        """The modules' files that importing the package may come to."""
        steps = (step for steps in self.main_traces for step in steps if step.kind == "import")
        names = {name for step in steps for name in step.words}
        return frozenset(self.modules[name] for name in names & self.modules.keys())


def module_name(path: str) -> str | None:
    *packages, file_name = installed_path(path).split("/")
    stem = file_name.partition(".")[0]
    if file_name.endswith(".py") and file_name != f"{stem}.py":
        return None
    parts = packages if stem == "__init__" else [*packages, stem]
    return ".".join(parts) if parts and all(part.isidentifier() for part in parts) else None


def parents_of(module: str) -> list[str]:
    """`a` and `a.b` for `a.b.c`."""
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
