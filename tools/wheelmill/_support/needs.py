"""What a wheel needs of the machine, besides a GPU."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from wheelmill._support.libraries import cuda_major_of
from wheelmill._support.symbols import torch_use
from wheelmill._targets.rules import CudaVersion
from wheelmill._wheel.facts import Facts, Library
from wheelmill._wheel.requirements import torch_ranges

Numbers = tuple[int, ...]


@dataclass(frozen=True)
class Needs:
    """Measured from the libraries, except for the two specifiers, which are declared."""

    machines: tuple[str, ...]  # "x86_64", "aarch64"
    glibc: Numbers | None
    glibcxx: Numbers | None
    toolkits: tuple[CudaVersion, ...]  # that made the device code
    linked_cuda: tuple[int, ...]  # majors of CUDA libraries that something else must supply
    torch_abi: str | None  # "stable" or "unstable"; None where no library calls torch
    stable_torch_since: tuple[int, int] | None
    requires_python: SpecifierSet | None
    requires_torch: SpecifierSet | None  # where markers give several, the first


def needs_of(facts: Facts) -> Needs:
    libraries = facts.libraries
    uses = [torch_use(facts, library) for library in libraries]
    since = max((use.stable_since for use in uses if use.stable_since), default=None)
    ranges = torch_ranges(facts.distribution) if facts.distribution else []
    held = {library.name for library in libraries}
    linked = {cuda_major_of(n) for library in libraries for n in library.needed if n not in held}
    return Needs(
        machines=tuple(sorted({library.machine for library in libraries})),
        glibc=newest_version(libraries, "GLIBC"),
        glibcxx=newest_version(libraries, "GLIBCXX"),
        toolkits=tuple(sorted({toolkit for library in libraries for toolkit in library.toolkits})),
        linked_cuda=tuple(sorted(major for major in linked if major)),
        torch_abi="unstable" if any(use.unstable for use in uses) else since and "stable",
        stable_torch_since=since,
        requires_python=facts.distribution.requires_python if facts.distribution else None,
        requires_torch=ranges[0].specifier if ranges else None,
    )


def newest_version(libraries: Iterable[Library], family: str) -> Numbers | None:
    pattern = re.compile(rf"{family}_([0-9]{{1,4}}(?:\.[0-9]{{1,4}})*)")
    matches = (pattern.fullmatch(name) for lib in libraries for _, name in lib.symbol_versions)
    return max((tuple(map(int, match[1].split("."))) for match in matches if match), default=None)
