"""Which libraries a wheel leaves to its dependencies, and which of NVIDIA's wheels it gains."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._loader.nvidia_wheels import load_table, supplied_by
from wheelmill._plan.variant import CompiledVariant
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.libraries import CUDA_LIBRARIES, cuda_library_named, stem, without_hash
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.requirements import names_torch


@dataclass(frozen=True)
class Source:
    folder: str  # from site-packages
    to_require: str | None = None  # the package of NVIDIA's, where no dependency brings it yet


def outside_libraries(
    facts: Facts, variant: CompiledVariant, torch: Path | None, build_site: Path
) -> dict[str, Source]:
    """By name, each library that is not to be bundled.

    `torch` is the site-packages of the one torch that the wheel will require, and `build_site`
    that of the build requirements.
    """
    assert facts.distribution
    required = [*facts.distribution.requirements.required, *variant.package.requirements.required]
    sources, patterns = {}, ["torch/lib/*.so*", "torch/lib/*.dll"]
    if variant.package.declared.adjusts("nvidia-libraries"):
        patterns.append("nvidia/*/lib/*.so*")
        sources = _of_build_requirements(facts, required, build_site)
        if variant.cuda:
            is_free = not torch and any(map(names_torch, required))
            if variant.platform.is_linux:  # Windows has no RPATH to lead to them
                sources |= _obtainable(facts, variant.cuda, is_free, variant.torch)
            sources |= _declared(facts, variant.cuda, required)
    if torch:
        paths = (path for pattern in patterns for path in torch.glob(pattern))
        sources |= {path.name: Source(path.parent.relative_to(torch).as_posix()) for path in paths}
    if torch and variant.cuda:
        for name in _too_old_in(torch, facts):
            sources.pop(name, None)
    return sources


def _too_old_in(torch: Path, facts: Facts) -> Iterator[str]:
    """Those of which a torch for an earlier CUDA pins a release that lacks what the wheel uses."""
    needed = {name for library in facts.libraries for name in library.needed}
    for found in distributions(path=[str(torch)]):
        row = load_table().get(package := canonicalize_name(found.name))
        for name in needed.intersection(row.library_names) if row else ():
            if Version(found.version) < _oldest(package, name, facts):
                yield name


def new_requirements(facts: Facts, sources: dict[str, Source]) -> list[str]:
    """Each allows the releases that have all that the wheel takes from it, within one major."""
    floors: dict[str, Version] = {}
    for name in {name for library in facts.libraries for name in library.needed}:
        if name in sources and (package := sources[name].to_require):
            floors[package] = max(_oldest(package, name, facts), floors.get(package, Version("0")))
    return [f"{package}>={floor},<{floor.major + 1}" for package, floor in sorted(floors.items())]


def _oldest(package: str, name: str, facts: Facts) -> Version:
    """Any older one would fail to load. A later one would clash with more of torch's exact pins."""
    row = load_table()[package]
    symbols = {each for lib in facts.libraries if name in lib.needed for each in lib.imports}
    releases = sorted(release for release, _ in row.places(name) if not release.is_prerelease)
    usual = [release for release in releases if release not in row.yanked] or releases
    fitting = (r for r in usual if symbols.isdisjoint(row.symbols_missing_from(name, r)))
    return next(fitting, usual[-1])


def _obtainable(facts: Facts, cuda: Cuda, is_free: bool, torch: str | None) -> dict[str, Source]:
    """All that NVIDIA's wheels have, since a library that is bundled may need one too.

    `is_free`: the wheel requires torch, but not just the `torch` of the build.
    """
    if cuda not in BUILD_TOOLKITS:
        return {}  # the table cannot say which release has the symbols of a newer toolkit
    table, sources = load_table(), {}
    torchs = supplied_by([Requirement(f"torch=={torch}")]) if is_free and torch else {}
    own = {library.name for library in facts.libraries}
    # cuDNN and NCCL for CUDA 12 install over those for 13, which another torch may have brought.
    rows = (row for row in CUDA_LIBRARIES if row.component and (row.is_in_toolkit or not is_free))
    for row in (row for row in rows if row.requirement(cuda) in table):
        package = row.requirement(cuda)
        for name in set(table[package].library_names) - own:
            pin = torchs.get(name)
            if pin and pin.package == package and pin.oldest < _oldest(package, name, facts):
                continue  # that torch could not be installed beside the wheel
            if cuda_library_named(stem(name)) is row:
                sources[name] = Source(row.folder(cuda), package)
    return sources


def _declared(facts: Facts, cuda: Cuda, required: list[Requirement]) -> dict[str, Source]:
    supplied = supplied_by(each for each in required if not names_torch(each))
    sources = {name: Source(library.folders[0]) for name, library in supplied.items()}
    # A release may be newer than the table.
    names = {canonicalize_name(each.name) for each in required}
    for name in {name for library in facts.libraries for name in library.needed}:
        row = cuda_library_named(stem(name))
        if row and row.component and row.requirement(cuda) in names:
            sources[name] = Source(row.folder(cuda))
    return sources


def _of_build_requirements(
    facts: Facts, required: list[Requirement], site: Path
) -> dict[str, Source]:
    """The libraries that it was linked to in packages which its users get too."""
    needed = {name for library in facts.libraries for name in library.needed}
    needed -= {library.name for library in facts.libraries}
    sources = {}
    for found in distributions(path=[str(site)]):
        name = canonicalize_name(found.name)
        own = [each for each in required if canonicalize_name(each.name) == name]
        is_pinned = any(str(each.specifier) == f"=={found.version}" for each in own)
        for file in (found.files or ()) if own else ():
            # Another release may have another number or hash in the name.
            is_lasting = file.suffix in (".so", ".dll") and without_hash(file.name) == file.name
            is_needed = (file.name.lower() if file.suffix == ".dll" else file.name) in needed
            if is_needed and (is_pinned or is_lasting):
                sources[file.name] = Source(file.parent.as_posix())
    return sources
