"""Part of loading: faults that lie in one file, whatever it needs."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Finding, error_if
from wheelmill._loader.entries import file_name
from wheelmill._targets.libraries import comes_with_windows, is_driver, is_toolkit, is_torch
from wheelmill._wheel.facts import Certainty, Facts, Library

_SMALLEST_PAGE, _LARGE_PAGE = 4 << 10, 64 << 10
_HAVE_LARGE_PAGES = ("aarch64", "ppc64le")
_AVX512_LEVEL = 4
_NUMPY_2 = SpecifierSet(">=2").to_range()
_PYTHONS_OF_NUMPY_2 = SpecifierSet(">=3.9").to_range()


def check(facts: Facts) -> Iterator[Finding]:
    for file in facts.unread:
        if file.is_placeholder:
            message = (
                f"{file.path} is {file.reason}, not a library, so loading it fails with 'invalid "
                "ELF header' or 'file too short'. Put the real file in its place: run `git lfs "
                "pull`, or follow the link, before the build."
            )
            yield Finding("loading/placeholder", "error", file.path, message, stops_import=True)
    for library in facts.libraries:
        if library.role == "object":
            continue
        if library.format == "pe":
            yield from _missing_dlls(library, facts)
            continue
        yield from _segments(library)
        yield from _cpu_level(library)
        yield from _numpy(library, facts)
    yield from _exec_bits(facts)


def _segments(library: Library) -> Iterator[Finding]:
    if library.largest_page is None:
        return
    if library.largest_page < _SMALLEST_PAGE:
        message = (
            f"A segment of {library.path} is not aligned to a page, so loading it fails with 'ELF "
            "load command address/offset not properly aligned'. Stripping a file after patchelf "
            "has changed it can do this: strip first."
        )
        yield Finding("loading/misaligned", "error", library.path, message, stops_import=True)
    elif library.machine in _HAVE_LARGE_PAGES and library.largest_page < _LARGE_PAGE:
        message = (
            f"{library.path} is aligned for pages of {library.largest_page >> 10} KiB. On "
            f"{library.machine} systems with pages of 64 KiB, such as many Grace servers, loading "
            "it fails with 'ELF load command alignment not page-aligned'. Link with "
            "-Wl,-z,max-page-size=65536, and give patchelf --page-size 65536."
        )
        yield Finding("loading/small-pages", "error", library.path, message)


def _cpu_level(library: Library) -> Iterator[Finding]:
    # Level 2 is fifteen years old, and the default of recent manylinux images.
    if (level := library.needed_x86_level) > 2:
        feature = "AVX-512" if level >= _AVX512_LEVEL else "AVX2"
        message = (
            f"A note in {library.path} demands x86-64-v{level}. On a CPU without {feature}, "
            "loading it fails with 'CPU ISA level is lower than required'. Build without "
            "-march=native, and choose faster code at run time."
        )
        yield Finding("loading/cpu-level", error_if(level >= _AVX512_LEVEL), library.path, message)


def _numpy(library: Library, facts: Facts) -> Iterator[Finding]:
    if library.numpy_major != 1 or not facts.distribution or "numpy" in facts.modules:
        return
    requirements = facts.distribution.requirements
    asked = [r for r in requirements.required if canonicalize_name(r.name) == "numpy"]
    is_kept_out = any(r.specifier.to_range().is_disjoint(_NUMPY_2) for r in asked)
    has_numpy_2 = bool(facts.installation and facts.installation.numpy_major == 2)
    if not has_numpy_2 and (is_kept_out or requirements.pythons.is_disjoint(_PYTHONS_OF_NUMPY_2)):
        return
    but = "NumPy 2 is installed" if has_numpy_2 else "the wheel allows NumPy 2"
    message = (
        f"{library.path} was built for NumPy 1, but {but}. There it fails with "
        "'A module that was compiled using NumPy 1.x cannot be run in NumPy 2'. Build with "
        "NumPy 2, which serves both, or require numpy<2."
    )
    # A new environment gets the newest NumPy.
    is_fatal = has_numpy_2 or facts.kind == "wheel"
    yield Finding(
        "loading/numpy",
        error_if(asked or has_numpy_2),
        library.path,
        message,
        stops_import=is_fatal,
    )


def _exec_bits(facts: Facts) -> Iterator[Finding]:
    elves = [library for library in facts.libraries if library.format == "elf"]
    programs = {library.path for library in elves if library.role == "executable"}
    steps = [step for steps in facts.main_traces for step in steps]
    runs = [step for step in steps if step.kind == "run" and step.certainty == Certainty.ALWAYS]
    # Scripts are known only by being run.
    names = {file_name(word) for step in runs for word in step.words}
    scripts = {name for name in names if name.endswith(".sh") or "." not in name}
    programs |= {path for path in facts.files if file_name(path) in scripts}
    callers = {step.path for step in steps} if runs else {file.path for file in facts.python_files}
    is_sure = not any(file.sets_modes for file in facts.python_files if file.path in callers)
    for path in sorted(path for path in programs if not facts.files[path].is_executable):
        message = (
            f"{path} is a program without its exec bit. Unless the package sets it, running it "
            "fails with 'Permission denied'. Keep the file's mode when it is copied and zipped."
        )
        yield Finding("loading/exec-bit", error_if(is_sure), path, message, stops_import=True)


def _missing_dlls(library: Library, facts: Facts) -> Iterator[Finding]:
    held = {other.name.lower() for other in facts.libraries}
    missing = [
        name
        for name in library.needed
        if name not in held and not comes_with_windows(name)
        if not (is_driver(name) or is_torch(name) or is_toolkit(name))
    ]
    if missing:
        message = (
            f"{library.path} imports {listing(missing)}, which neither the wheel, Windows nor "
            "Python provides. Unless a dependency does, importing fails with 'DLL load failed'. "
            "Bundle it with `delvewheel repair`."
        )
        yield Finding("loading/missing-dll", "warning", library.path, message)
