"""loading: the loader finds each library and symbol that importing the package needs."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace

from wheelmill._base.errors import listing
from wheelmill._gate.checks import loadable_files
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Promise
from wheelmill._support.libraries import is_torch
from wheelmill._support.loader.entries import Reach
from wheelmill._support.loader.places import Places
from wheelmill._support.loader.unresolved import Unresolved, unresolved_in
from wheelmill._support.loader.walk import Load, Miss, Walk
from wheelmill._support.nvidia_wheels import too_new
from wheelmill._support.symbols import demangle, short_name
from wheelmill._wheel.facts import Facts, Library

_CHECK = "loading"


def check(walked: Walk, facts: Facts, promise: Promise) -> Outcomes:
    yield from loadable_files.check(facts)
    if facts.distribution is None:
        yield Skipped(_CHECK, "there is no metadata to say what lies around the libraries.")
        return
    by_load = [(load, list(_faults_of(load, walked.places))) for load in walked.loads]
    # Of several libraries among which the package chooses, one that loads may be enough.
    is_any_choice_sound = any(
        load.entry.reach == Reach.LIKELY and not any(f.severity == "error" for f in found)
        for load, found in by_load
    )
    vital = Reach.CERTAIN if is_any_choice_sound else Reach.LIKELY
    worst: dict[str, Finding] = {}
    for load, found in sorted(by_load, key=lambda pair: -pair[0].entry.reach):
        for finding in found:
            is_spared = load.entry.reach < vital <= walked.reach.get(finding.path, vital)
            is_choice = load.entry.reach == Reach.LIKELY and is_any_choice_sound
            if (is_spared or is_choice) and not promise.is_build:
                finding = replace(finding, severity="warning")
            worst.setdefault(finding.message, finding)
    yield from worst.values()
    for library in facts.libraries:
        yield from _too_new(library, facts, walked.places)


def _faults_of(load: Load, places: Places) -> Iterator[Finding]:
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
        return Finding(_CHECK, "error", path, message, stops_import=True, cause=name)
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
    return Finding(_CHECK, error_if(miss.is_sure), path, message, stops_import=True, cause=cause)


def _unresolved(unresolved: Unresolved, load: Load, places: Places) -> Finding:
    needer, source, names = unresolved.needer, unresolved.source, unresolved.names
    shown = listing(dict.fromkeys(short_name(demangle(name)) for name in names), 3)
    if source is None:
        fault = f"uses {shown}, which nothing that it loads defines"
        fix = (
            "Compile and link the source that defines it, or use the versions that it was built for"
        )
        if names[0].startswith("__cudaRegisterLinkedBinary"):
            fix = "Add the device link step that -rdc needs"
    else:
        fault = f"needs {shown} from {source.path}, which lacks it"
        fix = f"Use the {source.name} that it was built with, or a later one"
    symptom = f"version {names[0]} not found" if unresolved.is_version else "undefined symbol"
    message = f"{needer.path} {fault}, so loading it fails with '{symptom}'. {fix}."
    path = needer.path if needer.path in places.own else load.entry.path
    return Finding(_CHECK, "error", path, message, stops_import=True)


def _too_new(library: Library, facts: Facts, places: Places) -> Outcomes:
    """An installation has been held to the libraries that it really has."""
    for name in () if facts.surroundings else library.needed:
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
            yield Finding(_CHECK, error_if(not is_torchs), library.path, message, cause=name)
