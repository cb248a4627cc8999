"""The changes between two wheels whose bytes are at hand: in their profiles, and in their files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from wheelmill._base.calls import Result, public
from wheelmill._base.errors import listing
from wheelmill._base.files import AnyPath
from wheelmill._base.units import format_size
from wheelmill._inspect import UnreadFile
from wheelmill._profile.changes import Change, Loss, compare, gpus_to_compare, is_lost
from wheelmill._profile.gpu_support import Unit, declared_units
from wheelmill._profile.profile import Profile
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.libraries import without_hash
from wheelmill._wheel.facts import Facts, is_bundled
from wheelmill._wheel.read import read_subject


class ListedChange(NamedTuple):
    kind: str  # gpu, driver, platform, glibc, cuda, python, torch, module, library or size
    breaking: bool  # some user of the old wheel cannot run the new one
    message: str


@dataclass(frozen=True)
class Difference(Result):
    ok: bool  # no change is breaking
    old: str
    new: str
    changes: tuple[ListedChange, ...]  # breaking ones first
    unread: tuple[UnreadFile, ...]  # libraries that could not be compared


@public
def diff(old: AnyPath, new: AnyPath) -> Difference:
    """Show what users lose or gain when one wheel takes the place of another."""
    sides = [read_subject(str(side)) for side in (old, new)]
    changes = tuple(ListedChange(c.kind, c.breaking, c.message) for c in diff_wheels(*sides))
    unread = tuple(UnreadFile(f.path, f.reason) for s in sides for f in s.unread if f.is_library)
    is_ok = not any(change.breaking for change in changes)
    return Difference(is_ok, sides[0].name, sides[1].name, changes, unread)


def diff_wheels(old: Facts, new: Facts) -> list[Change]:
    """Breaking changes first."""
    before, after = Profile.of(old), Profile.of(new)
    changes = [*compare([before], [after]), *_kernels(old, before, new, after)]
    if "library" not in (old.kind, new.kind):
        changes += [*_modules(old, new), *_libraries(old, new)]
    if old.kind == new.kind and old.size != new.size:
        sizes = f"from {format_size(old.size)} to {format_size(new.size)}"
        growth = f" ({new.size / old.size - 1:+.1%})" if old.size else ""
        changes.append(Change("size", f"The size went {sizes}{growth}."))
    return sorted(changes, key=lambda change: not change.breaking)


def _kernels(old: Facts, before: Profile, new: Facts, after: Profile) -> Iterator[Change]:
    """Still in the wheel, but no longer for some GPU. "Partly" or a new exception can hide that."""
    old_units, new_units = declared_units(old), declared_units(new)
    thinned = defaultdict(list)
    for gpu, name in gpus_to_compare([before, after]).items():
        gone = _kernels_of(unit for unit in new_units if not unit.serves(gpu))
        if gone and not is_lost(before.support(gpu), after.support(gpu)):
            gone &= _kernels_of(unit for unit in old_units if unit.serves(gpu))
            gone -= _kernels_of(unit for unit in new_units if unit.serves(gpu))
            if gone:
                thinned[frozenset(kernel for _, kernel in gone)].append(name)
    for kernels, names in thinned.items():
        lost = sorted({short_name(demangle(kernel)) for kernel in kernels})
        message = f"Lost kernels on {listing(names, 20)}: {listing(lost, 3)}."
        yield Change("gpu", message, _losses(lost))


def _kernels_of(units: Iterable[Unit]) -> set[tuple[str, str]]:
    named = ((without_hash(unit.library.path), unit) for unit in units)
    return {(path, kernel) for path, unit in named for kernel in unit.fatbin.kernels}


def _modules(old: Facts, new: Facts) -> Iterator[Change]:
    lost = sorted(old.modules.keys() - new.modules.keys())
    private = [name for name in lost if any(part.startswith("_") for part in name.split("."))]
    if public := sorted(set(lost) - set(private)):
        yield Change("module", f"Lost the modules {listing(public, 10)}.", _losses(public))
    if gained := sorted(new.modules.keys() - old.modules.keys()):
        yield Change("module", f"Gained the modules {listing(gained, 10)}.")
    if private:
        yield Change("module", f"Lost the private modules {listing(private, 10)}.")


def _libraries(old: Facts, new: Facts) -> Iterator[Change]:
    before, after = ({without_hash(lib.path) for lib in side.libraries} for side in (old, new))
    gained = sorted(after - before)
    if lost := sorted(before - after):
        # A bundled library may be no longer needed, and one that makes way for another is renamed.
        own = {without_hash(library.path) for library in old.libraries if not is_bundled(library)}
        missed = [] if gained else sorted(own - after)
        yield Change("library", f"Lost the libraries {listing(lost, 10)}.", _losses(missed))
    if gained:
        yield Change("library", f"Gained the libraries {listing(gained, 10)}.")


def _losses(names: Iterable[str]) -> list[Loss]:
    return [Loss(name, name) for name in names]
