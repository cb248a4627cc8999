"""Installed files that are not their package's any more: overwritten by another, lost or cut."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wheelmill._advice.machine import Status
from wheelmill._base.errors import listing
from wheelmill._doctor.environment import Environment
from wheelmill._doctor.mending import Fault, Mend, Mender
from wheelmill._doctor.package import Package
from wheelmill._targets.label import cuda_in_name
from wheelmill._wheel.facts import is_sample, module_name
from wheelmill._wheel.readers.distribution import spelled_hash


class Damage(NamedTuple):
    packages: tuple[Package, ...]  # whose files are concerned
    paths: Sequence[str]
    fault: Fault
    is_sure: bool = True  # or else it is a fault only if an import fails on it

    def touches(self, text: str) -> bool:
        """Whether an error names one of the libraries or modules."""
        names = (
            f"'{module_name(path)}'" if path.endswith(".py") else posixpath.basename(path)
            for path in self.paths
        )
        return any(name in text for name in names)


def find_damage(packages: Sequence[Package], mender: Mender) -> list[Damage]:
    found = list(_overwritten(packages, mender))
    shared = {path for damage in found for path in damage.paths}
    return found + [each for package in packages for each in _lost(package, shared, mender)]


def _code_of(package: Package) -> list[str]:
    """The files that its import may come to. Stray folders such as docs/ collide harmlessly."""
    folders = tuple(module.replace(".", "/") for module in package.modules)
    sources = (
        path
        for path in package.files
        if path.endswith(".py") and package.from_site(path).startswith(folders)
    )
    return [*package.libraries, *(path for path in sources if not is_sample(path))]


def _overwritten(packages: Sequence[Package], mender: Mender) -> Iterator[Damage]:
    environment, order = mender.environment, list(mender.environment.packages.values())
    contested: dict[tuple[Package, Package], set[str]] = defaultdict(set)
    for package in packages:
        for path in _code_of(package):
            for other in environment.owners[path]:
                hashes = {package.files[path][0], other.files[path][0]}
                if other.root == package.root and len(hashes) == 2 and all(hashes):
                    first, second = sorted((package, other), key=order.index)
                    contested[first, second].add(path)
    for pair, paths in contested.items():
        lost = {p: sorted(path for path in paths if not _is_intact(p, path)) for p in pair}
        yield _between(pair, sorted(paths), lost, mender)


def _between(
    pair: tuple[Package, Package],
    paths: Sequence[str],
    lost: dict[Package, list[str]],
    mender: Mender,
) -> Damage:
    environment = mender.environment
    loser, winner = sorted(pair, key=lambda package: -len(lost[package]))
    shown = min(lost[loser] or paths, key=lambda path: (path not in loser.libraries, len(path)))
    count = len(lost[loser])
    message = (
        f"{winner} has overwritten {count} file{'s' * (count != 1)} of {loser}, such as {shown}. "
        "The two cannot share an environment."
    )
    # Two builds of one project have most of their files in common.
    common = [path for path in _code_of(loser) if path in winner.files]
    if 2 * len(common) < min(len(_code_of(package)) for package in pair):
        fault = Fault(loser.name, "warning", message, (mender.reinstall(loser),))
        return Damage((loser,), lost[loser], fault)
    drop, keep = sorted(pair, key=lambda p: (*_worth(p, environment), -len(lost[p])))
    is_used = loser.is_for_gpu or (loser.is_nvidias and environment.dependents_of(loser))
    status: Status = "fails" if is_used or (keep is loser and keep.is_nvidias) else "warning"
    advice = f"Keep {keep.name}, and install it again, since removing the other takes its files"
    if users := dict.fromkeys(package.name for package in environment.dependents_of(drop)):
        advice = f"{drop.name} came with {listing(users)}, and may come back with it. {advice}"
    again = mender.reinstall(keep).commands
    mend = Mend(advice, (mender.uninstall(drop), *again) if again else ())
    return Damage(pair, paths, Fault(loser.name, status, message, (mend,)))


def _worth(package: Package, environment: Environment) -> tuple[bool, bool, bool, bool]:
    users = {user.key for user in environment.dependents_of(package)}
    cuda, torch = cuda_in_name(package.key), environment.torch
    is_like_torch = bool(cuda and torch and torch.cuda and cuda.major == torch.cuda.major)
    return package.is_for_gpu or package.is_nvidias, "torch" in users, is_like_torch, bool(users)


def _is_intact(package: Package, path: str) -> bool:
    """The size mostly tells, and a library may have a gigabyte."""
    file, (stated, size) = package.root / path, package.files[path]
    algorithm = stated.partition("=")[0]
    if str(_size_of(file)) != size or algorithm not in hashlib.algorithms_guaranteed:
        return False
    with file.open("rb") as opened:
        found = hashlib.file_digest(opened, algorithm).digest()
    return spelled_hash(algorithm, found) == stated


def _size_of(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _lost(package: Package, shared: set[str], mender: Mender) -> Iterator[Damage]:
    sizes = {
        path: _size_of(package.root / path) for path in _code_of(package) if path not in shared
    }
    if missing := [path for path in sizes if sizes[path] is None]:
        message = (
            f"{package} has lost {listing(missing, 1)}. That happens when a package with the same "
            "files is uninstalled, or an install is cut short."
        )
        is_used = not package.is_nvidias or mender.environment.dependents_of(package)
        fault = Fault(package.name, "fails", message, (mender.reinstall(package),))
        is_sure = missing[0] in package.libraries or any(
            package.module_of(path) in package.modules for path in missing
        )
        yield Damage((package,), missing, fault, bool(is_used and is_sure))
    # Images are stripped and libraries patched on purpose, so this alone is no fault.
    changed = [
        path
        for path in package.libraries
        if sizes.get(path) is not None and package.files[path][1] not in ("", str(sizes[path]))
    ]
    if changed:
        message = f"{package} has a file that was cut or changed after its install: {changed[0]}."
        fault = Fault(package.name, "fails", message, (mender.reinstall(package, is_changed=True),))
        yield Damage((package,), changed, fault, is_sure=False)


def as_cause(damage: Damage) -> Fault:
    return replace(damage.fault, status="fails")
