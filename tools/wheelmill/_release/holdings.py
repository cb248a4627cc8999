"""What the destinations hold of a release already, by the names and hashes that they list."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, StepError, WheelmillError, listing
from wheelmill._base.files import digest
from wheelmill._index.entry import Entry
from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import Variant
from wheelmill._release.contents import planned_release
from wheelmill._release.destinations import Destinations, open_destinations
from wheelmill._release.github import NoPagesError
from wheelmill._release.model import Check, Destination, Release, Store
from wheelmill._release.static_index import StaticIndex
from wheelmill._targets.gpus import best_code, format_targets
from wheelmill._targets.label import wheels_among
from wheelmill._wheel.evidence import DistFile


@dataclass(frozen=True)
class Holdings:
    release: Release
    places: Destinations
    # By each destination that could be read, in the order of upload: the SHA-256 of each file,
    # where that is listed.
    hashes: dict[str, Mapping[str, str | None]] = field(default_factory=dict)
    unread: dict[str, WheelmillError] = field(default_factory=dict)
    listed: dict[str, Entry] = field(default_factory=dict)  # the whole catalog, by file

    @property
    def names(self) -> set[str]:
        return {name for files in self.hashes.values() for name in files}

    @property
    def missing(self) -> list[str]:
        """A planned file that no destination takes is made for the first release alone."""
        served = set(map(self.release.planned_like, self.names))
        is_first = served <= {None}
        unserved = (name for name in self.release.planned if name not in served)
        return [name for name in unserved if is_first or self.places.taking(name)]

    def differences(self) -> Iterator[str]:
        """Where a published file stands for a planned one, and is known to be something else."""
        for name in sorted(self.names):
            planned = self.release.planned_like(name)
            if planned and planned not in self.names:
                yield f"{name} is published, and stands for the planned {planned}."
            variant, entry = self.release.variants.get(planned or ""), self.listed.get(name)
            if variant and entry and (faults := list(_unlike(variant, entry))):
                yield (
                    f"{name} is published, but it is not the planned wheel: it {listing(faults)}. "
                    "A published name never changes, so the planned one needs another label or a "
                    "new version."
                )

    def other_recipes(self) -> Iterator[str]:
        for name, variant in self.release.variants.items():
            tree, entry = variant.package.tree, self.listed.get(name)
            if entry and entry.recipe not in (None, digest(tree.upstream, tree.recipe)):
                yield (
                    f"{name} is published from other sources, patches or settings. A published "
                    "name never changes: undo that change, or patch the version too."
                )

    def check(self) -> Check:
        problems, remarks = list(self.other_recipes()), list(self.differences())
        for name in filter(self.release.planned_like, sorted(self.names)):
            known = {place: files[name] for place, files in self.hashes.items() if files.get(name)}
            if len(set(known.values())) > 1:
                said = f"{name} has other bytes in each of these: {listing(known)}."
                if self.release.ref:  # other tools often build a file once for each destination
                    remarks.append(f"{said} Each keeps its own.")
                else:
                    problems.append(f"{said} Delete the wrong or cut one there, and run again.")
            planned = self.release.planned_like(name)
            if planned != name and any(file.name == planned for file in self.release.files):
                problems.append(
                    f"{planned} is published already, as {name}. "
                    f"Remove it from {self.release.dist}, and build with --missing."
                )
        return Check.of("published files", problems, remarks)

    def completed(self, scratch: Path, reporter: Reporter) -> Release:
        """With a copy of each file that one destination has and another lacks, as after a cut.

        A rebuild could give other bytes under the same name.
        """
        release, github = self.release, self.places.github
        at_hand = {file.name for file in (*release.files, *release.copies)}
        sent = (n for n in wheels_among(self.names) if github and github.was_sent_by_us(n))
        names = dict.fromkeys([*sorted(sent), *release.planned])
        files = [
            self._fetch(name, scratch, reporter)
            for name in names
            if name not in at_hand and self._is_incomplete(name)
        ]
        copies = [f for f in files if f.name.endswith(".whl") and f.distribution.is_auto]
        files = [file for file in files if file not in copies]
        entries = {f.name: Entry.of(f) for f in files if f.name.endswith(".whl")}
        order = {name: number for number, name in enumerate(release.planned)}
        return replace(
            release,
            files=tuple(sorted((*release.files, *files), key=lambda f: order.get(f.name, -1))),
            entries={**release.entries, **entries},
            copies=tuple(copies),
            fetched=frozenset(file.name for file in (*files, *copies)),
        )

    def _is_incomplete(self, name: str) -> bool:
        holders = [place for place, files in self.hashes.items() if name in files]
        # What an index took over from other tools was never meant for the other destinations.
        is_ours = name in self.listed and self.listed[name].trials
        if not holders or (StaticIndex.name in holders and not is_ours):
            return False
        takers = (place for place in self.places.taking(name) if place in self.hashes)
        return any(place not in holders for place in takers)

    def _fetch(self, name: str, scratch: Path, reporter: Reporter) -> DistFile:
        place = next(place for place in self.places if name in self.hashes.get(place.name, ()))
        with reporter.step(f"Fetching {name}, which only some destinations have"):
            place.download(name, scratch / name)
        file = DistFile.read(scratch / name)
        try:
            if self.hashes[place.name][name] not in (None, file.sha256):
                raise InputError("damaged-file", "It does not have the hash that is listed.")
            if name.endswith(".whl"):
                Entry.of(file)
        except InputError as error:
            raise StepError(
                f"The other destinations lack {name}, and the copy in {place.address} cannot "
                f"serve. {error} Delete it there, or put the released file into "
                f"{self.release.dist}."
            ) from None
        return file


def read_holdings(plan: Plan, release: Release, reporter: Reporter) -> Holdings:
    empty = replace(release, files=(), entries={})
    holdings = Holdings(release, open_destinations(plan.matrix, empty, release.dist, reporter))
    for place in holdings.places:
        try:
            with reporter.step(f"Looking for this release in {place.address}"):
                files = _held_by(place, holdings.listed)
        except WheelmillError as error:
            holdings.unread[place.name] = error
        else:
            holdings.hashes[place.name] = {n: files[n] for n in files if release.has_file(n)}
    return holdings


def _held_by(place: Destination, listed: dict[str, Entry]) -> Mapping[str, str | None]:
    """An index also adds its catalog's entries to `listed`."""
    if not isinstance(place, StaticIndex):
        return cast(Store, place).holdings()
    place.may_be_new = lambda: True  # whether it may is for the release's own checks to say
    try:
        place.survey()
    except NoPagesError:
        return {}
    listed.update((entry.file, entry) for entry in place.earlier)
    return {**place.taken_over, **{entry.file: entry.sha256 for entry in place.earlier}}


def missing_files(plan: Plan, dist: Path, reporter: Reporter) -> set[str]:
    """The planned files that the release's destinations lack."""
    holdings = read_holdings(plan, release := planned_release(plan, dist), reporter)
    for place, error in holdings.unread.items():
        message = f"What is missing is not known, since '{place}' could not be read. {error}"
        raise StepError(message)
    if problem := next(holdings.other_recipes(), None):
        raise InputError("conflict", problem)
    for difference in holdings.differences():
        reporter.note(difference)
    missing, github = holdings.missing, holdings.places.github
    if missing and github and (problem := github.why_closed()):
        raise StepError(problem)
    if missing:
        reporter.note(f"{len(missing)} of the {len(release.planned)} planned files are missing.")
    else:
        reporter.note(f"Nothing is missing: the destinations hold all of {release.version}.")
    is_elsewhere = release.checkout and release.checkout.sha != release.commit
    if missing and is_elsewhere and not (release.ref or release.is_nightly):
        reporter.note(
            f"The checkout is not at {release.tag}, so that release would refuse files from it. "
            f"Add --ref {release.tag}."
        )
    return set(missing)


def _unlike(variant: Variant, entry: Entry) -> Iterator[str]:
    profile, cuda = entry.profile, variant.label.cuda
    if profile.code and not variant.targets and variant.label.is_for_cpu:
        yield "has GPU code"
    lacking = [
        target
        for target in variant.targets
        if not best_code((c for c in profile.code if c.kind == target.kind), target.arch)
    ]
    if profile.code and lacking:
        yield f"has no code for {format_targets(lacking)}"
    built = profile.cuda
    if cuda and built and (built.major != cuda.major or built.minor not in (None, cuda.minor)):
        yield f"is for CUDA {built} and not {cuda}"
    if profile.torch:
        allowed = profile.torch[0].specifier
        refused = [t for t in variant.pinned_torches if not allowed.contains(t, prereleases=True)]
        if refused:
            yield f"does not serve torch {listing(refused)}"
