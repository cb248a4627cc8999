"""loading: the loader finds each library and symbol that importing the package needs."""

import posixpath
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from wheelmill._base.errors import listing
from wheelmill._gate.checks import loadable_files
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Promise
from wheelmill._loader.entries import Entry, Reach
from wheelmill._loader.nvidia_wheels import too_new
from wheelmill._loader.unresolved import Unresolved, is_device_link, unresolved_in
from wheelmill._loader.walk import Load, Miss, Places, Walk
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.libraries import is_torch
from wheelmill._wheel.facts import Facts, Library

_CHECK = "loading"


def check(walked: Walk, facts: Facts, promise: Promise) -> Outcomes:
    own_faults = list(loadable_files.check(facts))
    if facts.distribution is None:
        yield from own_faults
        yield Skipped(_CHECK, "there is no metadata to say what lies around the libraries.")
        return
    found = [(load, list(_faults_of(load, walked.places, own_faults))) for load in walked.loads]
    failed = {load.entry for load, faults in found if any(map(_is_fatal, faults))}
    vital = _vital([load.entry for load in walked.loads], failed)
    worst: dict[str, Finding] = {}
    for load, faults in sorted(found, key=lambda pair: pair[0].entry not in vital):
        for finding in faults:
            if load.entry in vital:
                finding = replace(finding, is_on_import_path=True)
            elif walked.reach[finding.path] >= Reach.LIKELY and not promise.is_build:
                finding = replace(finding, severity="warning")
            worst.setdefault(finding.message, finding)
    yield from worst.values()
    yield from (finding for finding in own_faults if finding.message not in worst)
    for library in facts.libraries:
        yield from _too_new(library, facts, walked.places)


def _is_fatal(finding: Finding) -> bool:
    return finding.severity == "error" and finding.stops_import


def _vital(entries: Sequence[Entry], failed: Set[Entry]) -> set[Entry]:
    """The entries whose failure hurts every user."""
    seen = {e for e in entries if e.reach == Reach.LIKELY and e.earlier.is_whole}
    seen |= {entry for entry in entries if entry.reach == Reach.CERTAIN}
    if seen:
        # Of several libraries among which the package chooses, one that loads may be enough.
        sound_choices = {entry.choice for entry in seen - failed if entry.choice}
        return {entry for entry in seen if entry.choice not in sound_choices}
    # The import loads nothing, so the package is its other modules and commands.
    later = {entry for entry in entries if entry.reach in (Reach.ON_REQUEST, Reach.LIKELY)}
    return later if 2 * len(later & failed) >= len(later) else set()


def _faults_of(load: Load, places: Places, own_faults: Sequence[Finding]) -> Iterator[Finding]:
    paths = {file.path for file in load.files}
    yield from (fault for fault in own_faults if fault.path in paths and fault.stops_import)
    for miss in load.misses:
        yield _miss(miss, places)
    for unresolved in unresolved_in(load, places):
        yield _unresolved(unresolved, load, places)


def _miss(miss: Miss, places: Places) -> Finding:
    path, name = miss.needer.path, miss.name
    symptom = f"'{name}: cannot open shared object file'"
    if miss.folder is None:
        message = (
            f"{path} needs {name}, which is nowhere in this environment or on this system, so "
            f"loading it fails with {symptom}. Install the package that ships it."
        )
        return Finding(
            "loading/missing-library",
            error_if(miss.is_sure),
            path,
            message,
            stops_import=True,
            cause=name,
        )
    if miss.misnamed:
        message = (
            f"{path} needs {name}, but the wheel has that library only as {miss.misnamed.path}. "
            f"The loader looks for a file's name, so loading fails with {symptom}. Rename it."
        )
        return Finding("loading/misnamed", error_if(miss.is_sure), path, message, stops_import=True)
    entry = f"$ORIGIN/{posixpath.relpath(miss.folder, places.folder_of(miss.needer))}"
    where = f"lies in {miss.folder.removeprefix(f'{places.site}/')}, off its search path"
    fix = f"Add {entry.removesuffix('/.')} to its RPATH"
    if miss.by == "dlopen":
        message = (
            f"{path} may open {name} by name, which {where}. Unless it puts the whole path "
            f"together itself, that fails when the feature is first used. {fix}."
        )
    else:
        unless = "Unless the system has one" if miss.is_sure else "Unless something else loads it"
        message = (
            f"{path} needs {name}, which {where}. {unless}, loading fails with {symptom}. "
            f"{fix}, or {'import torch' if is_torch(name) else 'load it'} first."
        )
    cause = f"{miss.by} {miss.folder}"
    return Finding(
        "loading/search-path", error_if(miss.is_sure), path, message, stops_import=True, cause=cause
    )


def _unresolved(unresolved: Unresolved, load: Load, places: Places) -> Finding:
    needer, source, names = unresolved.needer, unresolved.source, unresolved.names
    shown = listing(dict.fromkeys(short_name(demangle(name)) for name in names), 3)
    if source is None:
        fault = f"uses {shown}, which nothing that it loads defines"
        fix = (
            "Compile and link the source that defines it, or use the versions that it was built for"
        )
        if is_device_link(names[0]):
            fix = "Add the device link step that -rdc needs"
    else:
        fault = f"needs {shown} from {source.path}, which lacks it"
        fix = f"Use the {source.name} that it was built with, or a later one"
    symptom = f"version {names[0]} not found" if unresolved.is_version else "undefined symbol"
    unless = "So" if unresolved.is_sure else "Unless something that was loaded earlier does,"
    message = f"{needer.path} {fault}. {unless} loading it fails with '{symptom}'. {fix}."
    path = needer.path if needer.path in places.own else load.entry.path
    return Finding(
        "loading/undefined", error_if(unresolved.is_sure), path, message, stops_import=True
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
