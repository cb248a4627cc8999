"""platform-tag: each library loads on every system that the tag names."""

import re
from collections.abc import Sequence, Set

from packaging.version import Version

from wheelmill._base.errors import listing
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if
from wheelmill._loader.nvidia_wheels import packages_with, supplied_by
from wheelmill._loader.policy import Policy, policy_for
from wheelmill._targets.libraries import (
    comes_with_torch,
    is_driver,
    is_rocm,
    is_toolkit,
    is_torch,
    stem,
)
from wheelmill._targets.platform import Platform
from wheelmill._wheel.facts import Facts, Library
from wheelmill._wheel.requirements import Requirements, are_all_known

_CHECK = "platform-tag"
_SYSTEM_NAMES = {"elf": "Linux", "pe": "Windows"}
_METAPACKAGES = ("cuda-toolkit", "tensorrt")


def check(facts: Facts, promise: Promise) -> Outcomes:
    if not facts.distribution or not facts.distribution.tags:
        yield Skipped(_CHECK, "there is no wheel tag to hold the libraries to.")
        return
    requirements = facts.distribution.requirements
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
    held = {path.rpartition("/")[2] for path in facts.files}
    held |= {library.soname for library in facts.libraries if library.soname}
    if any(is_toolkit(name) for library in libraries for name in library.needed):
        held |= supplied_by(requirements.all).keys()
    for library in libraries:
        fitting = [policy for policy in policies if fits(library, policy.tag)]
        yield from _symbol_versions(library, fitting)
        if fitting:
            yield from _outside_libraries(facts, requirements, library, fitting[0], held, promise)


def fits(library: Library, tag: str) -> bool:
    platform = Platform.of_tag(tag)
    return (library.format, library.machine) == (platform.library_format, platform.cpu)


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
            message = (
                f"{library.path} needs {listing(late)}, which the tag {policy.tag} does not "
                f"promise. On older systems loading it fails with 'version {late[0]} not found'. "
                "Build against an older sysroot, link libstdc++ statically, or raise the tag."
            )
            yield Finding("platform-tag/symbols", "error", library.path, message, cause=policy.tag)
            return


def _natural(version: str) -> list[str]:
    return [part.zfill(4) for part in re.split(r"[._]", version)]


def _outside_libraries(
    facts: Facts,
    requirements: Requirements,
    library: Library,
    policy: Policy,
    held: Set[str],
    promise: Promise,
) -> Outcomes:
    dependencies = requirements.names(extras=True)
    has_torch = "torch" in dependencies or any(map(is_torch, library.needed))
    missing = [
        name
        for name in library.needed
        if not (policy.provides(name) or name in held or is_driver(name))
        and not (has_torch and comes_with_torch(name))
        and not _named_by_dependency(name, dependencies)
    ]
    if missing:
        # A system-wide toolkit or an unfamiliar dependency may supply it, and among several
        # libraries this one may be an optional plugin.
        required = requirements.names(extras=False)
        is_certain = (
            are_all_known(required)
            and not all(is_toolkit(name) or is_rocm(name) for name in missing)
            and (promise.is_build or len(facts.libraries) == 1)
        )
        message = (
            f"{library.path} needs {listing(missing)}, which neither the wheel, {policy.tag} nor "
            f"a dependency of that name provides. Where it is absent, loading fails with "
            f"'{missing[0]}: cannot open shared object file'. Bundle it with `auditwheel repair`, "
            "or depend on a package that ships it."
        )
        yield Finding(
            "platform-tag/library", error_if(is_certain), library.path, message, stops_import=True
        )


def _named_by_dependency(library: str, dependencies: set[str]) -> bool:
    """nvidia-cublas-cu12 ships libcublasLt.so.12, and apache-tvm-ffi libtvm_ffi.so."""
    name = stem(library).replace("_", "-").replace("cudart", "runtime")
    if packages_with(library):
        # The table knows which of NVIDIA's own packages have it, and has been asked.
        dependencies = {d for d in dependencies if not d.startswith(("nvidia-", "cuda-toolkit"))}
    if is_toolkit(library) and any(d.startswith(_METAPACKAGES) for d in dependencies):
        return True
    for dependency in dependencies:
        core = re.sub(r"^(nvidia-(cuda-)?|lib)|-cu\d+$", "", dependency)
        is_nvidias = dependency.startswith("nvidia-")
        if f"-{name}-" in f"-{core}-" or (is_nvidias and name.startswith(core)):
            return True
    return False
