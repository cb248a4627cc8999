"""metadata, record and size: what installers and indexes will make of the wheel."""

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name, canonicalize_version

from wheelmill._base.errors import listing
from wheelmill._base.units import format_size
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if
from wheelmill._targets.hosting import GITHUB_MAX_SIZE, PYPI_MAX_SIZE
from wheelmill._targets.versions import allowed_pythons, pythons_in
from wheelmill._wheel.facts import Distribution, Facts

_LIBRARY = re.compile(r"\.(so[\d.]*|pyd|dll)$")
_UNHASHED = ("RECORD", "RECORD.jws", "RECORD.p7s")


def check_metadata(facts: Facts, promise: Promise) -> Outcomes:
    distribution = facts.distribution
    if distribution is None:
        yield Skipped("metadata", "there is no single .dist-info folder.")
        return
    path = f"{distribution.dist_info}/METADATA" if distribution.dist_info else facts.name
    for fault in _metadata_faults(facts, distribution):
        message = (
            f"{fault}. Installers refuse or skip such a wheel. Correct the project's metadata and "
            "build again: renaming or editing a wheel is not enough."
        )
        yield Finding(
            "metadata/invalid", "error", path, message, stops_import=facts.kind == "wheel"
        )
    if distribution.wheel_tags and distribution.wheel_tags != distribution.tags:
        inside = listing(sorted(map(str, distribution.wheel_tags)))
        outside = listing(sorted(map(str, distribution.tags)))
        message = (
            f"The file name is tagged {outside}, but WHEEL says {inside}. Once it is installed, "
            "tools such as `pip check` judge it by the second. Retag it with `wheel tags`."
        )
        severity = error_if(promise.is_build)
        yield Finding("metadata/tags", severity, f"{distribution.dist_info}/WHEEL", message)


def _metadata_faults(facts: Facts, distribution: Distribution) -> Iterator[str]:
    if distribution.dist_info_count != 1:
        yield f"{facts.name} has {distribution.dist_info_count} .dist-info folders, not one"
        return
    folder = distribution.dist_info or ""
    if absent := [name for name in ("METADATA", "WHEEL") if f"{folder}/{name}" not in facts.files]:
        yield f"{folder} has no {listing(absent)}"
        return
    folder_name, _, folder_version = folder.removesuffix(".dist-info").rpartition("-")
    for where, name, version in (
        ("METADATA", distribution.metadata_name, distribution.metadata_version),
        (f"the folder {folder}", folder_name, folder_version),
    ):
        if canonicalize_name(name or "") != distribution.name:
            yield f"{facts.name} is named {distribution.name}, but {where} says {name or 'nothing'}"
            break
        if canonicalize_version(version or "") != canonicalize_version(distribution.version):
            said = version or "nothing"
            yield f"{facts.name} is version {distribution.version}, but {where} says {said}"
            break
    for field in distribution.invalid_fields:
        yield f"'{field}' in {folder} is not valid"
    tagged = pythons_in(allowed_pythons(distribution.tags))
    if tagged and distribution.requirements.pythons.is_empty:
        required = distribution.requires_python
        yield f"The wheel is for Python {listing(tagged, 2)}, but requires {required}"


def check_manifest(facts: Facts, promise: Promise) -> Outcomes:
    distribution = facts.distribution
    if distribution is None or distribution.dist_info is None:
        yield Skipped("record", "there is no single .dist-info folder.")
        return
    record = f"{distribution.dist_info}/RECORD"
    advice = (
        "Strict installers and indexes refuse the wheel, and uninstalling can leave files behind. "
        "After changing a wheel, rewrite RECORD with `wheel unpack` and `wheel pack`."
    )
    if distribution.manifest is None:
        yield Finding("record/missing", "error", record, f"{record} is missing. {advice}")
        return
    exempt = {f"{distribution.dist_info}/{name}" for name in _UNHASHED}
    listed = {path: row for path, row in distribution.manifest.items() if not path.endswith("/")}
    if facts.kind != "wheel":
        # An installer adds scripts outside site-packages, and bytecode, which it does not hash.
        exempt |= {path for path, row in listed.items() if path.startswith("..") or not row[0]}
    changed = [
        path
        for path, (digest, size) in listed.items()
        if (file := facts.files.get(path))
        and (digest.rstrip("=") != file.hash or size not in ("", str(file.size)))
    ]
    for paths, fault in (
        (changed, "has the wrong hash or size for"),
        (facts.files.keys() - listed.keys(), "does not list"),
        (listed.keys() - facts.files.keys(), "lists files that are not there:"),
    ):
        if wrong := sorted(set(paths) - exempt):
            message = f"RECORD {fault} {listing(wrong)}. {advice}"
            path = wrong[0] if len(wrong) == 1 else record
            # As when the CPU variant of a package is installed over its GPU variant.
            is_fatal = facts.kind == "installed" and any(map(_LIBRARY.search, wrong))
            yield Finding("record/mismatch", "error", path, message, stops_import=is_fatal)


def check_size(facts: Facts, promise: Promise) -> Outcomes:
    budget = promise.size_budget
    if facts.kind != "wheel" and budget is None:
        yield Skipped("size", "it is not a wheel file, and there is no budget.")
        return
    is_for_pypi = facts.distribution and not facts.distribution.version.local
    if budget is not None:
        limit, what = budget, f"its budget of {format_size(budget)}, so every install takes longer"
    elif is_for_pypi:
        limit, what = PYPI_MAX_SIZE, "PyPI's default limit of 100 MiB, so an upload may fail"
    else:
        limit, what = GITHUB_MAX_SIZE, "the 2 GiB of a GitHub release, so an upload would fail"
    if facts.size > limit:
        largest = max(facts.files, key=lambda path: facts.files[path].size, default=facts.name)
        message = (
            f"{facts.name} is {format_size(facts.size)}, {format_size(facts.size - limit)} over "
            f"{what}. Its largest file is {largest}, and `wheelmill inspect` shows the bytes of "
            "each GPU. Strip the libraries, split the wheel by GPU, or raise the limit."
        )
        yield Finding("size/over", error_if(budget is not None), facts.name, message)
