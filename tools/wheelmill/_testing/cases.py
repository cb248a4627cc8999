"""Which wheels to test, and with which Python and torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.tags import Tag

from wheelmill._base.errors import InputError
from wheelmill._base.files import sha256_file
from wheelmill._plan.variant import group_of_label
from wheelmill._project.package import Package
from wheelmill._project.schema import TestPair
from wheelmill._targets.platform import PLATFORMS, Platform, host_platform
from wheelmill._wheel.facts import Distribution, Facts
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import BuildRecord


@dataclass(frozen=True)
class Subject:
    path: Path
    sha256: str
    facts: Facts
    distribution: Distribution
    record: BuildRecord
    package: Package | None  # None without a matrix: no smoke script or GPU tests are known

    @property
    def platform(self) -> Platform | None:
        tag = next(iter(self.distribution.tags)).platform
        return next((p for p in PLATFORMS.values() if tag.endswith(f"_{p.machine}")), None)

    @property
    def is_foreign(self) -> bool:
        return self.platform not in (None, host_platform())

    @property
    def group(self) -> str:
        return group_of_label(self.record.label)

    @property
    def needs_torch(self) -> bool:
        required = {r.name for r in self.distribution.requirements if "extra" not in str(r.marker)}
        return "torch" in required or "torch" in self.record.toolchain


@dataclass(frozen=True, order=True)
class Pair:
    """An empty `python` stands for the running interpreter, with whatever torch it has."""

    python: str = ""
    torch: str = ""


def read_subject(path: Path, packages: dict[str, Package]) -> Subject:
    facts = read_facts(path)
    if not facts.distribution or not facts.record:
        raise InputError(f"{path} was not built by wheelmill. Move it away, or build it again.")
    package = packages.get(facts.distribution.name)
    return Subject(path, sha256_file(path), facts, facts.distribution, facts.record, package)


def pairs_for(subject: Subject, listed: tuple[TestPair, ...], default: Pair) -> list[Pair]:
    built = subject.record.toolchain.get("torch", default.torch) if subject.needs_torch else None
    tag = next(iter(subject.distribution.tags))
    return narrow_pairs(listed, default, tag, built, _pinned_torch(subject), subject.is_foreign)


def narrow_pairs(
    listed: tuple[TestPair, ...],
    default: Pair,
    tag: Tag,
    built: str | None,
    pinned: str | None,
    is_foreign: bool,
) -> list[Pair]:
    """The matrix's pairs, narrowed to what a wheel's tag and torch pin allow.

    `built` is the torch that it was built with, or None if it needs no torch.
    """
    pairs = [Pair(pair.python, pair.torch or "") for pair in listed] or [default]
    if tag.interpreter.startswith("cp"):
        own = f"3.{tag.interpreter.removeprefix('cp3')}"
        allowed = [
            pair
            for pair in pairs
            if pair.python == own or (tag.abi == "abi3" and _minor(pair.python) > _minor(own))
        ]
        pairs = allowed or [Pair(own)]
    if built is not None:
        pairs = [Pair(pair.python, pinned or pair.torch or built) for pair in pairs]
    else:
        pairs = [Pair(pair.python) for pair in pairs]
    # Emulation is slow, so it gets the first pair alone.
    return pairs[:1] if is_foreign else list(dict.fromkeys(pairs))


def _minor(python: str) -> int:
    return int(python.split(".")[1])


def _pinned_torch(subject: Subject) -> str | None:
    for requirement in subject.distribution.requirements:
        pin = re.fullmatch(r"==([\d.]+\d)", str(requirement.specifier))
        if requirement.name == "torch" and pin:
            return pin[1]
    return None
