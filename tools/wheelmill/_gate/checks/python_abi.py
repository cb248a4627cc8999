"""python-abi: each extension loads in every Python that the tags name."""

import re
from collections.abc import Iterable

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.version import Version

from wheelmill._base.errors import listing
from wheelmill._gate.checks.platform_tag import fits
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Promise
from wheelmill._profile.symbols import python_imports
from wheelmill._targets.versions import pythons_in
from wheelmill._wheel.facts import Facts, Library

_CHECK = "python-abi"
_SUFFIX = re.compile(r"\.(?:cpython-|cp)(3\d{1,2}t?)[dm]*-[^.]*\.(?:so|pyd)$")
_INTERPRETER_LIBRARY = re.compile(r"(?:lib)?python(3)\.?(\d{1,2})(t?)[dm]*\.(?:so|dll)")
_ONE_VERSION = re.compile(r"cp(3\d{1,2}t?)[dmu]*")


def check(facts: Facts, promise: Promise) -> Outcomes:
    if not facts.distribution or not facts.distribution.tags:
        yield Skipped(_CHECK, "there is no wheel tag to hold the libraries to.")
        return
    tags = sorted(
        {Tag(tag.interpreter, tag.abi, "any") for tag in facts.distribution.tags}, key=str
    )
    # pip reads py2.py3 as two tags, and one finding serves for both.
    tags = [tag for tag in tags if not tag.interpreter.startswith("py2")] or tags
    shared = [library for library in facts.libraries if library.role == "shared"]
    has_choice = len({(library.format, library.machine) for library in shared}) > 1
    platforms = {tag.platform for tag in facts.distribution.tags}
    for library in shared:
        # Helpers for other systems are platform-tag's to report.
        if not has_choice or any(fits(library, platform) for platform in platforms):
            for tag in tags:
                yield from _check_library(facts, library, tag)


def _check_library(facts: Facts, library: Library, tag: Tag) -> Outcomes:
    spelled = f"{tag.interpreter}-{tag.abi}"
    exact = _ONE_VERSION.fullmatch(tag.interpreter if tag.abi == "none" else tag.abi)
    if built_for := _built_for(library):
        module = _SUFFIX.sub("", library.path)
        versions = {_built_for(o) for o in facts.libraries if _SUFFIX.sub("", o.path) == module}
        if exact and exact[1] in versions:
            return
        message = (
            f"{library.path} is built for CPython {_version(built_for)} alone, but the wheel is "
            f"tagged {spelled}. In other versions it cannot be imported. Tag the wheel "
            f"cp{built_for.rstrip('t')}-cp{built_for}, or build with Py_LIMITED_API as abi3."
        )
        # No version of a usual Python is free-threaded.
        pythons = SpecifierSet("<3" if built_for.endswith("t") else f"=={_version(built_for)}.*")
        severity = error_if(exact or len(versions) == 1)
        needs_python = pythons if len(versions) == 1 else None
        yield Finding(
            "python-abi/one-version", severity, library.path, message, needs_python=needs_python
        )
        return
    if exact or tag.abi not in ("abi3", "abi3t", "none"):
        return
    symbols = python_imports(facts, library)
    floor, needs_python = _oldest_python(facts, tag), None
    if tag.abi == "none" and symbols:
        fault = (
            f"calls CPython ({listing(symbols, 3)}), but the tag {spelled} says that it does not"
        )
        fix = "Tag the wheel abi3 or for one version, or drop the CPython API"
    elif unstable := [name for name, added in symbols.items() if added is None]:
        fault = f"uses {listing(unstable)}, outside the stable ABI that the tag {spelled} promises"
        fix = "Build with Py_LIMITED_API, or tag the wheel for one version"
    elif floor and (late := _newer_than(symbols.items(), floor)):
        newest = max(filter(None, symbols.values()))
        needs_python = SpecifierSet(f">={newest}")
        fault = f"uses {listing(late)}, stable since Python {newest}, under the tag {spelled}"
        fix = f"Set Py_LIMITED_API to the tagged version, or tag the wheel cp3{newest.minor}-abi3"
    else:
        return
    message = (
        f"{library.path} {fault}. In some Pythons that pip accepts, importing it fails with "
        f"'undefined symbol', or crashes. {fix}."
    )
    yield Finding("python-abi/symbols", "error", library.path, message, needs_python=needs_python)


def _oldest_python(facts: Facts, tag: Tag) -> Version | None:
    """That installers accept, by the tag and by Requires-Python."""
    if not (tagged := _ONE_VERSION.fullmatch(tag.interpreter)):
        return None
    assert facts.distribution
    allowed = map(Version, pythons_in(facts.distribution.requirements.pythons))
    oldest = Version(_version(tagged[1].rstrip("t")))
    return max(oldest, min(allowed, default=oldest))


def _built_for(library: Library) -> str | None:
    """`312` or `313t`, where the file name or a linked library binds it to one version."""
    if match := _SUFFIX.search(library.name):
        return match[1]
    matches = map(_INTERPRETER_LIBRARY.match, library.needed)
    return next(("".join(match.groups()) for match in matches if match), None)


def _version(digits: str) -> str:
    return f"3.{digits[1:]}"


def _newer_than(symbols: Iterable[tuple[str, Version | None]], floor: Version) -> list[str]:
    return [name for name, added in symbols if added and added > floor]
