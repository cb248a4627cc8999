"""hygiene: warnings of what works for most users, and is seldom meant."""

import posixpath
import re
from collections import defaultdict

from wheelmill._base.errors import listing
from wheelmill._base.units import format_size
from wheelmill._gate.terms import Finding, Outcomes, Promise
from wheelmill._targets.cpus import AVX2_LEVEL, AVX512_LEVEL, x86_level
from wheelmill._targets.libraries import stem, without_hash
from wheelmill._wheel.facts import (
    SAMPLE_FOLDER,
    Facts,
    Library,
    LooseCode,
    installed_path,
    is_bundled,
    is_for_import,
)

# Only libstdc++ itself defines these. Templates from its headers are in every C++ library.
_CXX_RUNTIME_SYMBOLS = ("_ZNSt8ios_base4InitC1Ev", "_ZNSt6localeC1Ev", "__cxa_throw")
_CXX_RUNTIMES = ("stdc++", "c++", "c++abi")
_COMMON_FOLDER = re.compile(rf"{SAMPLE_FOLDER.pattern}|testing|docs?|benchmarks")
_COMMON_DLL = re.compile(
    r"msvcp\d+(_\w+)?|vcomp\d+|concrt\d+|i?omp\w*(\..*)?|zlib1?|tbb\d*|openblas"
)
_VERSION_SUFFIX = re.compile(r"(?<=\.so)(\.\d+)+$")


def check(facts: Facts, promise: Promise) -> Outcomes:
    for library in facts.libraries:
        yield from _of_library(library, promise)
    for aspect in (_debug_code, _copies, _common_folders, _missing_sources):
        yield from aspect(facts)


def _warning(code: str, path: str, message: str, cause: str | None = None) -> Finding:
    return Finding(code, "warning", path, message, cause=cause)


def _of_library(library: Library, promise: Promise) -> Outcomes:
    path = library.path
    is_declared = x86_level(promise.cpu_baseline) == AVX512_LEVEL
    if library.uses_avx512 and not (is_declared or is_bundled(library)):
        message = (
            f"{path} uses AVX-512. Unless it checks the CPU first, it dies with 'Illegal "
            "instruction' on those without. Build without -march=native."
        )
        yield _warning("hygiene/avx512", path, message)
    elif library.is_avx_throughout and (x86_level(promise.cpu_baseline) or 1) < AVX2_LEVEL:
        message = (
            f"{path} was compiled for AVX throughout. Unless the package checks the CPU before it "
            "loads that file, it dies with 'Illegal instruction' on those without. Build without "
            "-march=native or -mavx2, or declare a cpu-baseline."
        )
        yield _warning("hygiene/avx", path, message)
    is_runtime = stem(library.name) in _CXX_RUNTIMES
    if library.role == "shared" and not is_runtime and library.exports & {*_CXX_RUNTIME_SYMBOLS}:
        message = (
            f"{path} exports the libstdc++ that was linked into it. Other libraries in the process "
            "can bind to a mix of two copies, and crash. Link with -Wl,--exclude-libs,ALL."
        )
        yield _warning("hygiene/cxx-runtime", path, message)
    is_plain_name = library.format == "pe" and without_hash(library.name) == library.name
    if is_plain_name and _COMMON_DLL.fullmatch(stem(library.name)):
        message = (
            f"{path} is bundled under its plain name. Windows loads one DLL of each name, so "
            "another package's older copy may be used instead. Rename it with `delvewheel repair`."
        )
        yield _warning("hygiene/plain-dll", path, message)


def _debug_code(facts: Facts) -> Outcomes:
    files: list[Library | LooseCode] = [*facts.libraries, *facts.loose_code]
    for file in files:
        if any(image.is_debug for fatbin in file.fatbins for image in fatbin.images):
            message = (
                f"{file.path} holds device code that was compiled with -G, which turns "
                "optimisation off and can be many times slower. Use -lineinfo instead."
            )
            yield _warning("hygiene/debug-code", file.path, message)


def _copies(facts: Facts) -> Outcomes:
    groups = defaultdict(list)
    for library in facts.libraries:
        family = _VERSION_SUFFIX.sub("", library.path)
        groups[family, facts.files[library.path].hash].append(library)
    for first, *copies in groups.values():
        if copies:
            message = (
                f"{listing(copy.name for copy in copies)} beside {first.path} hold the same bytes, "
                f"as a wheel turns links into copies. That wastes "
                f"{format_size(first.size * len(copies))}, and two copies can be loaded at once. "
                "Keep only the one that is named by its SONAME."
            )
            yield _warning("hygiene/copies", first.path, message, cause="copies")


def _common_folders(facts: Facts) -> Outcomes:
    if not facts.distribution:
        return
    tops = {installed_path(file.path).partition("/")[0] for file in facts.python_files}
    for folder in sorted(filter(_COMMON_FOLDER.fullmatch, tops - {facts.distribution.name})):
        message = (
            f"{folder}/ is installed at the top of site-packages, where it collides with other "
            "packages' and hides the user's own. Leave it out, or move it into the package."
        )
        yield _warning("hygiene/common-folder", f"{folder}/", message)


def _missing_sources(facts: Facts) -> Outcomes:
    """Sources that the package compiles as it runs."""
    by_name = {posixpath.basename(path): path for path in facts.files}
    named = {
        file.path: set(map(posixpath.basename, file.source_names))
        for file in facts.python_files
        if file.source_names and is_for_import(file.path) and not file.path.endswith("/setup.py")
    }
    waiting = sorted(named)
    while waiting:
        path = waiting.pop()
        if missing := sorted(name for name in named[path] if name not in by_name):
            message = (
                f"{path} names {listing(missing)}, which the wheel does not hold. If the package "
                "compiles that as it runs, it fails then. Add it to the package's data files."
            )
            yield _warning("hygiene/missing-source", path, message, cause="sources")
        for source in sorted(by_name[name] for name in named[path] if name in by_name):
            if source not in named:
                named[source] = set(facts.cuda_includes.get(source, ()))
                waiting.append(source)
