"""loading: the loader finds each library and symbol that importing the package needs."""

import posixpath
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._base.errors import listing
from wheelmill._gate.terms import (
    Finding,
    Outcomes,
    Promise,
    Skipped,
    error_if,
    error_or_unknown,
    softened,
)
from wheelmill._loader.entries import (
    LIBRARY_ENDING,
    Entry,
    Reach,
    doubt_on_path,
    file_name,
    files_of,
    loadable_paths,
)
from wheelmill._loader.nvidia_wheels import is_shipped_by, too_new
from wheelmill._loader.policy import Policy, is_runtime
from wheelmill._loader.search import Load, Miss, Places
from wheelmill._loader.unresolved import Unresolved, is_device_link
from wheelmill._loader.walk import Walk
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.cpus import AVX512_LEVEL, x86_level
from wheelmill._targets.libraries import is_toolkit, is_torch
from wheelmill._wheel.facts import HERE, LOAD_FLAGS, Certainty, Facts, Library, module_name

_CHECK = "loading"
_ADD_DLL_FOLDER = "Give that folder to os.add_dll_directory (with `winmode`, put it on PATH)"
_SMALLEST_PAGE, _LARGE_PAGE = 4 << 10, 64 << 10
_GLIBC_THAT_ASKS_LESS = Version("2.35")
# glibc's reserve for static TLS, and the part of it that any one library may count on.
_RESERVED_TLS, _OPTIONAL_TLS = 1720, 512
_PLAIN_PATH = 6  # pieces, the package's folder among them. With more, it may lead elsewhere
_HAVE_LARGE_PAGES = ("aarch64", "ppc64le")
_NUMPY_2 = SpecifierSet(">=2").to_range()
_PYTHONS_OF_NUMPY_2 = SpecifierSet(">=3.9").to_range()


def check(walked: Walk, facts: Facts, promise: Promise) -> Outcomes:
    own_faults = list(_own_faults(facts, walked.places, promise))
    if facts.distribution is None:
        yield from own_faults
        yield Skipped(_CHECK, "there is no metadata to say what lies around the libraries.")
        return
    found = {load.entry: list(_faults_of(load, walked, own_faults)) for load in walked.loads}
    failed = {entry for entry in found if any(each.severity == "error" for each in found[entry])}
    vital = _vital(walked, failed) if failed else set()
    worst: dict[str, Finding] = {}
    faulty = (entry for entry in found if found[entry])
    for entry in sorted(faulty, key=lambda e: (e not in vital, -walked.reach_of_entry(e))):
        for finding in found[entry]:
            reach = walked.reach_of_entry(entry)
            worst.setdefault(finding.message, _weighed(finding, reach, entry in vital, promise))
    yield from worst.values()
    yield from (finding for finding in own_faults if finding.message not in worst)
    yield from _left_out(facts, walked)
    for library in facts.libraries:
        yield from _too_new(library, facts, walked.places)


def _vital(walked: Walk, failed: Set[Entry]) -> set[Entry]:
    """The entries whose failure hurts every user."""
    entries = [load.entry for load in walked.loads]
    if certain := {entry for entry in entries if entry.reach == Reach.CERTAIN}:
        return certain
    doubtful = {entry for entry in failed if walked.reach_of_entry(entry) == Reach.LIKELY}
    # Whichever of its libraries the import chooses, it fails.
    if seen := {entry for entry in entries if entry.step and entry.reach > Reach.ON_REQUEST}:
        return doubtful if seen <= failed else set()
    # The import loads nothing, so the package is its other modules and commands.
    later = {entry for entry in entries if entry.reach > Reach.NEVER} | doubtful
    needed = {entry for entry in later & failed if walked.reach_of_entry(entry) != Reach.OPTIONAL}
    return needed if 2 * len(needed) >= len(later) else set()


def _weighed(finding: Finding, reach: Reach, is_vital: bool, promise: Promise) -> Finding:
    if finding.severity == "warning":
        return finding
    if is_vital or reach == Reach.CERTAIN:
        return replace(finding, is_on_import_path=True)
    if promise.is_build and finding.severity == "error":
        return finding
    # Nothing shows that the package lives without a module which its users may ask for.
    return softened(finding, Reach.UNKNOWN if reach == Reach.ON_REQUEST else reach)


def _faults_of(load: Load, walked: Walk, own_faults: Sequence[Finding]) -> Iterator[Finding]:
    paths, places = {file.path for file in load.files}, walked.places
    yield from (fault for fault in own_faults if fault.path in paths and fault.stops_import)
    yield from _init_function(load)
    yield from _static_tls(load)
    alike: dict[object, list[Miss]] = {}
    for miss in load.misses:
        key = miss.name if miss.folder else None
        alike.setdefault((miss.needer.path, key, miss.is_sure, miss.is_sought), []).append(miss)
    for miss, *more in alike.values():
        names = tuple(each.name for each in (miss, *more))
        finding = _miss(miss, listing(names), places)
        if finding.check == "platform-tag":
            finding = replace(finding, needs_libraries=names)
        yield replace(finding, path=_blamed(miss.needer, load, places))
    for unresolved in walked.unresolved[load.entry]:
        yield _unresolved(unresolved, _blamed(unresolved.needer, load, places))


def _blamed(needer: Library, load: Load, places: Places) -> str:
    """A finding is on one of the wheel's own files."""
    return needer.path if needer.path in places.own else load.entry.path


def _miss(miss: Miss, names: str, places: Places) -> Finding:
    """`names` has all that its library needs and that lie nowhere."""
    path, name, is_dll = miss.needer.path, miss.name, miss.needer.format == "pe"
    symptom = "'DLL load failed'" if is_dll else f"'{name}: cannot open shared object file'"
    code, severity, cause = "loading/search-path", error_or_unknown(miss.is_sure), None
    unless = "Unless the system has one" if miss.is_sure else "Unless something else supplies it"
    if miss.folder is None and places.facts.installation:
        code, cause = "loading/missing-library", names
        message = (
            f"{path} needs {names}, which is nowhere in this environment or on this system, so "
            f"loading it fails with {symptom}. Install the package that ships it."
        )
    elif miss.folder is None:
        code, cause = "loading/missing-dll" if is_dll else "platform-tag/library", names
        severity = "warning" if miss.is_sought else severity
        system = places.policy.tag if places.policy else "the system"
        message = (
            f"{path} needs {names}, which neither the wheel, {'Windows' if is_dll else system} nor "
            f"a dependency within its reach is known to provide. {unless}, loading fails with "
            f"{symptom}. Bundle it with `{'delvewheel' if is_dll else 'auditwheel'} repair`, or "
            "depend on a package that ships it, and load that first."
        )
    elif miss.misnamed:
        code = "loading/misnamed"
        message = (
            f"{path} needs {name}, but the wheel has that library only as {miss.misnamed.path}. "
            f"The loader looks for a file's name, so loading fails with {symptom}. Rename it."
        )
    else:
        entry = f"$ORIGIN/{posixpath.relpath(miss.folder, places.folder_of(miss.needer))}"
        folder = miss.folder.removeprefix(f"{places.site}/")
        where, cause = f"lies in {folder}, off its search path", f"{miss.by} {miss.folder}"
        fix = f"Add {entry.removesuffix('/.')} to its RPATH"
        fix = _ADD_DLL_FOLDER if is_dll else fix
        message = (
            f"{path} needs {name}, which {where}. {unless}, loading fails with {symptom}. "
            f"{fix}, or {'import torch' if is_torch(name) else 'load it'} first."
        )
        if miss.by == "dlopen":
            severity = "warning"
            message = (
                f"{path} may open {name} by name, which {where}. Unless it puts the whole path "
                f"together itself, that fails when the feature is first used. {fix}."
            )
    return Finding(code, severity, path, message, stops_import=True, cause=cause)


def _unresolved(unresolved: Unresolved, path: str) -> Finding:
    needer, source, names = unresolved.needer, unresolved.source, unresolved.names
    shown = listing(dict.fromkeys(short_name(demangle(name)) for name in names), 3)
    fault = f"uses {shown}, which nothing that it loads defines"
    fix = "Compile and link the source that defines it, or use the versions that it was built for"
    if source:
        fault = f"needs {shown} from {source.path}, which lacks it"
        fix = f"Use the {source.name} that it was built with, or a later one"
    elif unresolved.why:
        fault = f"uses {shown}, but {unresolved.why}"
        fix = "Build it against the oldest system and Python that it is for, and link what it calls"
    elif is_device_link(names[0]):
        fix = "Add the device link step that -rdc needs"
    symptom = f"version {names[0]} not found" if unresolved.is_version else "undefined symbol"
    symptom = "DLL load failed" if needer.format == "pe" else symptom
    unless = "So" if unresolved.is_sure else "Unless something that was loaded earlier has it,"
    glibc = unresolved.needs_glibc
    where = f" before glibc {glibc}" if glibc else ""
    message = f"{needer.path} {fault}. {unless} loading it fails{where} with '{symptom}'. {fix}."
    severity = error_or_unknown(unresolved.is_sure)
    return Finding(
        "loading/undefined", severity, path, message, stops_import=not glibc, needs_glibc=glibc
    )


def _init_function(load: Load) -> Iterator[Finding]:
    library, step = load.files[0], load.entry.step
    if not isinstance(library, Library) or not (module := module_name(library.path)):
        return
    # A library that is opened by its path may have any name, and needs no such function.
    is_imported = step.kind == "import" if step else library.is_meant_for_import
    if is_imported and not library.has_own_init_function:
        name = module.rpartition(".")[2]
        message = (
            f"{library.path} has no function PyInit_{name}, so importing it fails with 'dynamic "
            "module does not define module export function'. Give the module in its source the "
            "name of its file, and export that function."
        )
        # pefile gives no exports at all where it cannot read their table.
        severity = error_or_unknown(library.exports or library.format == "elf")
        yield Finding("loading/init-function", severity, library.path, message, stops_import=True)


def _static_tls(load: Load) -> Iterator[Finding]:
    """The reserve is the whole process's, so what went before counts too."""
    held = {id(each): each for old in (*load.before, load) for each in old.libraries}
    users = [each for each in held.values() if each.static_tls and not is_runtime(each.name)]
    total, largest = sum(each.static_tls for each in users), max(users, key=_tls, default=None)
    is_new = any(each.static_tls for each in load.libraries if not is_runtime(each.name))
    if largest and is_new and total > _OPTIONAL_TLS and load.libraries[0].role == "shared":
        is_over = total > _RESERVED_TLS
        message = (
            f"With {largest.path}, libraries take {total} bytes of static thread-local data, and "
            f"glibc keeps about {_RESERVED_TLS} for all that a process loads later. So "
            f"{'' if is_over else 'beside other such packages, '}loading fails with 'cannot "
            "allocate memory in static TLS block'. Build without -ftls-model=initial-exec, and "
            "jemalloc with --disable-initial-exec-tls."
        )
        path = load.entry.path if largest.path.startswith("/") else largest.path
        yield Finding("loading/static-tls", error_if(is_over), path, message, stops_import=True)


def _tls(library: Library) -> int:
    return library.static_tls


def _left_out(facts: Facts, walked: Walk) -> Iterator[Finding]:
    """What the import opens in the package's own folder, and is not there."""
    paths = [*loadable_paths(facts), *(file.path for file in facts.unread)]
    has_unseen = any(not load.entry.step for load in walked.loads)
    requires = facts.distribution.requirements.required if facts.distribution else ()
    for steps in facts.main_traces:
        may_be_made = any(step.kind == "run" for step in steps)
        for step in (step for step in steps if step.kind == "load"):
            names = sorted(file_name(word) for word in step.words if LIBRARY_ENDING.search(word))
            is_always, place = step.certainty == Certainty.ALWAYS, f"{step.path}:{step.line}"
            if is_always and names and (doubt := doubt_on_path(step, paths)):
                fault, is_sure = f"{place} loads {listing(names)} {doubt}", False
                fix = "Make the path from __file__, with the file's real folder and name"
            elif HERE in step.words and names and not files_of(step, paths):
                # With no library at all, no branch can find one in the wheel.
                is_needed = is_always or (step.certainty == Certainty.MAYBE and not paths)
                if not is_needed or any(is_toolkit(n) or is_shipped_by(n, requires) for n in names):
                    continue
                fault = (
                    f"{place} loads {listing(names)} from the package's folder, and the wheel has "
                    "no such library"
                )
                fix = "Add the library to the package's data files"
                is_whole_name = all(name[0].isalpha() and "*" not in name for name in names)
                may_lead_out = len(step.words - LOAD_FLAGS) > _PLAIN_PATH or (
                    requires and any(".." in word for word in step.words)
                )
                is_sure = is_always and (is_whole_name or not has_unseen)
                is_sure = is_sure and not (may_be_made or may_lead_out)
            else:
                continue
            message = (
                f"{fault}. {'So' if is_sure else 'Unless it is found elsewhere,'} importing it "
                f"fails with 'cannot open shared object file'. {fix}."
            )
            severity = error_or_unknown(is_sure)
            yield Finding(
                "loading/missing-library", severity, step.path, message, stops_import=True
            )


def _too_new(library: Library, facts: Facts, places: Places) -> Outcomes:
    """An installation has been held to the libraries that it really has."""
    for name in () if facts.installation else library.needed:
        supplied = places.supplied_as(name)
        if not supplied or places.anywhere(name, library):
            continue
        is_torchs = supplied.through == "torch"
        # A labelled wheel is for the torch of that CUDA version, whatever the usual index has.
        if is_torchs and facts.label.cuda:
            continue
        if late := too_new(supplied, library.imports):
            newest = max(late.values())
            message = (
                f"{library.path} uses {listing(sorted(late), 3)}, which came with "
                f"{supplied.package} {newest}, but the wheel allows {supplied.oldest}"
                f"{' through torch' if is_torchs else ''}. With that, loading it fails with "
                f"'undefined symbol'. Require {supplied.package}>={newest}, or build with an "
                "older toolkit."
            )
            yield Finding(
                "loading/too-new", error_if(not is_torchs), library.path, message, cause=name
            )


def _own_faults(facts: Facts, places: Places, promise: Promise) -> Iterator[Finding]:
    for file in facts.unread:
        if file.is_placeholder:
            message = (
                f"{file.path} is {file.reason}, not a library, so loading it fails with 'invalid "
                "ELF header' or 'file too short'. Put the real file in its place: run `git lfs "
                "pull`, or follow the link, before the build."
            )
            yield Finding("loading/placeholder", "error", file.path, message, stops_import=True)
    for library in facts.libraries:
        if library.role == "object" or library.format == "pe":
            continue
        yield from _segments(library, places.policy)
        yield from _cpu_level(library, x86_level(promise.cpu_baseline))
        yield from _numpy(library, facts)
    yield from _exec_bits(facts)


def _segments(library: Library, policy: Policy | None) -> Iterator[Finding]:
    if library.largest_page is None:
        return
    is_for_new_glibc = policy and (not policy.glibc or policy.glibc >= _GLIBC_THAT_ASKS_LESS)
    if library.largest_page < _SMALLEST_PAGE:
        message = (
            f"A segment of {library.path} is not aligned to a page, so loading it fails with 'ELF "
            "load command address/offset not properly aligned'. Stripping a file after patchelf "
            "has changed it can do this: strip first."
        )
        yield Finding("loading/misaligned", "error", library.path, message, stops_import=True)
    elif library.is_off_alignment and library.role == "shared" and not is_for_new_glibc:
        message = (
            f"A segment of {library.path} does not keep its own alignment. Before glibc "
            f"{_GLIBC_THAT_ASKS_LESS}, loading it fails with 'ELF load command address/offset not "
            "properly aligned'. Strip first, and then use a recent patchelf."
        )
        yield Finding(
            "loading/misaligned", "error", library.path, message, needs_glibc=_GLIBC_THAT_ASKS_LESS
        )
    elif library.machine in _HAVE_LARGE_PAGES and library.largest_page < _LARGE_PAGE:
        message = (
            f"{library.path} is aligned for pages of {library.largest_page >> 10} KiB. On "
            f"{library.machine} systems with pages of 64 KiB, such as many Grace servers, loading "
            "it fails with 'ELF load command alignment not page-aligned'. Link with "
            "-Wl,-z,max-page-size=65536, and give patchelf --page-size 65536."
        )
        yield Finding("loading/small-pages", "error", library.path, message)


def _cpu_level(library: Library, baseline: int | None) -> Iterator[Finding]:
    # Level 2 is fifteen years old, and the default of recent manylinux images.
    if (level := library.needed_x86_level) > (baseline or 2):
        feature = {2: "SSE4.2", 3: "AVX2"}.get(level, "AVX-512")
        advice = "Build without -march=native, and choose faster code at run time."
        message = (
            f"A note in {library.path} demands x86-64-v{level}. On a CPU without {feature}, "
            "loading it fails with 'CPU ISA level is lower than required'. "
            + ("Build it for the package's cpu-baseline, or raise that." if baseline else advice)
        )
        severity = error_if(baseline or level >= AVX512_LEVEL)
        yield Finding("loading/cpu-level", severity, library.path, message)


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
