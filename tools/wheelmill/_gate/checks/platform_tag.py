"""platform-tag: each library loads on every system that the tag names."""

import re
from collections.abc import Sequence

from packaging.version import Version

from wheelmill._base.errors import listing
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if
from wheelmill._loader.policy import Policy, policy_for
from wheelmill._targets.platform import Platform
from wheelmill._wheel.facts import Facts, Library

_CHECK = "platform-tag"
_SYSTEM_NAMES = {"elf": "Linux", "pe": "Windows"}


def check(facts: Facts, promise: Promise) -> Outcomes:
    if not facts.distribution or not facts.distribution.tags:
        yield Skipped(_CHECK, "there is no wheel tag to hold the libraries to.")
        return
    platforms = sorted({tag.platform for tag in facts.distribution.tags})
    libraries = [library for library in facts.libraries if library.role != "object"]
    for platform in platforms:
        yield from _wrong_system(libraries, platform)
    if facts.kind == "wheel" and (bare := [p for p in platforms if p.startswith("linux_")]):
        message = (
            f"The tag {bare[0]} says nothing of the glibc that the wheel needs, so pip installs it "
            "on systems where it cannot load, and PyPI refuses it. Run `auditwheel repair`."
        )
        yield Finding("platform-tag/bare", error_if(promise.is_build), facts.name, message)
        yield Skipped(_CHECK, f"{bare[0]} promises no glibc version.")
    policies = sorted(
        filter(None, map(policy_for, platforms)), key=lambda p: p.glibc or Version("0")
    )
    for library in libraries:
        yield from _symbol_versions(library, [p for p in policies if fits(library, p.tag)])


def fits(library: Library, tag: str) -> bool:
    return library.suits(Platform.of_tag(tag))


def _wrong_system(libraries: Sequence[Library], platform: str) -> Outcomes:
    # Some packages carry helpers for many systems, and choose one as they run.
    shared = [library for library in libraries if library.role == "shared"]
    if platform == "any":
        has_choice = len({(library.format, library.machine) for library in shared}) != 1
        misfits = shared
    else:
        has_choice = any(fits(library, platform) for library in libraries)
        misfits = [lib for lib in (shared if has_choice else libraries) if not fits(lib, platform)]
    for library in misfits:
        message = (
            f"{library.path} is for {_SYSTEM_NAMES[library.format]} on {library.machine}, but the "
            f"tag is {platform}. pip installs the wheel where that file cannot be loaded. Build "
            "for the tagged platform, or correct the tag."
        )
        is_vital = platform != "any" and (library.is_extension_module or library.fatbins)
        severity = error_if(is_vital or not has_choice)
        yield Finding(
            "platform-tag/system", severity, library.path, message, stops_import=platform != "any"
        )


def _symbol_versions(library: Library, policies: Sequence[Policy]) -> Outcomes:
    for policy in policies:
        asked = {version for name, version in library.symbol_versions if policy.provides(name)}
        if late := sorted((v for v in asked if not policy.allows(v)), key=_natural, reverse=True):
            newest = {version.partition("_")[0]: version for version in reversed(late)}
            message = (
                f"{library.path} needs {listing(sorted(newest.values()))}, which the tag "
                f"{policy.tag} does not promise. On older systems loading it fails with 'version "
                f"{late[0]} not found'. Build against an older sysroot, link libstdc++ "
                "statically, or raise the tag."
            )
            yield Finding("platform-tag/symbols", "error", library.path, message, cause=policy.tag)
            return


def _natural(version: str) -> list[str]:
    return [part.zfill(4) for part in re.split(r"[._]", version)]
