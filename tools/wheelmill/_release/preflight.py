"""Every check, for every destination, before the first byte leaves."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from packaging.version import Version

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, WheelmillError
from wheelmill._base.http import UnreachableError
from wheelmill._index.entry import Entry, read_auto_entry
from wheelmill._profile.changes import Loss, compare
from wheelmill._project.release_section import ReleaseSection
from wheelmill._release.contents import (
    SUBJECTS_FILE,
    check_tag,
    check_with_twine,
    commit_problems,
    evidence_problems,
    file_problems,
)
from wheelmill._release.destinations import Destinations
from wheelmill._release.extras import check_extra_wheels, judged
from wheelmill._release.holdings import Holdings
from wheelmill._release.model import Check, Destination, Release, release_of
from wheelmill._release.rehearsal import unrehearsed_files
from wheelmill._release.repository import Repository
from wheelmill._release.static_index import StaticIndex
from wheelmill._release.unlisted import has_earlier_release, keep_unlisted
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import WheelName, is_nightly, wheels_among
from wheelmill._targets.platform import ANY_PLATFORM, parse_platform, platforms_of


@dataclass
class Preflight:
    release: Release
    destinations: Destinations
    section: ReleaseSection
    holdings: Holdings
    scratch: Path
    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.outcome != "failed" for check in self.checks)

    def run(
        self, reporter: Reporter, accepted: Sequence[str], new_index: bool, upload: bool
    ) -> None:
        """A dry run may skip a check, and says so. For an upload, a skipped check has failed."""
        release, index = self.release, self.destinations.index
        accepted = [*self.section.accept_loss, *accepted]
        if self.section.index and self.section.index.first == release.version:
            new_index = True
        checks = [
            Check.of("files", [*file_problems(release, self.holdings.missing), *self._homeless()]),
            Check.of("commit", commit_problems(release)),
            check_tag(release),
            Check.of("evidence", evidence_problems(release, self.section.gpu_evidence)),
            check_with_twine(release),
        ]
        if release.matches:
            with reporter.step("Checking the extra wheels"):
                checks.append(check_extra_wheels(release, self.holdings.names))
        if release.copies:
            with reporter.step("Checking the wheels of auto/"):
                checks.append(Check.of("auto copies", _copy_problems(release)))
        if self.holdings.names:
            checks.append(self.holdings.check())
        for place in self.destinations:
            if index and place is index:
                index.may_be_new = lambda: new_index or self._is_first_release(index)
            checks.append(Check.of(f"{place.name} rules", place.broken_rules()))
            with reporter.step(f"Reading {place.address}"):
                checks.append(_attempt(f"{place.name} contents", self._check_contents, place))
        if index and index.name in self.destinations.surveys:
            if index.is_on_pages and not new_index:
                checks.append(_attempt("pages", _check_pages, index))
            if list(self.destinations) != [index] and not release.is_nightly:
                with reporter.step("Comparing the index with the other destinations"):
                    keep = partial(
                        keep_unlisted, release, self.destinations, self.scratch, reporter
                    )
                    checks.append(_attempt("earlier releases", keep, accepted))
        if release.is_nightly:
            checks.append(self.destinations.verdict("version", list(self._later_releases()), ()))
        else:
            with reporter.step("Comparing with the previous release"):
                checks.append(_attempt("losses", self._check_losses, accepted))
        if upload and (release.dist / SUBJECTS_FILE).is_file():
            checks.append(Check.of("dry run", unrehearsed_files(release, self.destinations)))
        self.checks = list(map(_insisted_on, checks)) if upload else checks
        if repository := self.destinations.repository:
            reason = "It is tried with --upload, once all else has passed."
            login = Check("repository login", "skipped", (reason,))
            if upload and self.ok:
                login = _insisted_on(_attempt(login.name, _check_login, repository))
            self.checks.append(login)

    def _homeless(self) -> Iterator[str]:
        """The files that a repository leaves out, where it is the only destination."""
        release, repository = self.release, self.destinations.repository
        left_out = [f for f in release.built if repository and repository.leaves_out(f.name)]
        for file in (*release.extras, *left_out):
            if not self.destinations.taking(file.name):
                yield f"No destination takes {file.name}. Add 'github' or 'index' under 'release'."

    def _later_releases(self) -> Iterator[str]:
        """A nightly's number comes from the tags, and not every release has one."""
        files = (file for s in self.destinations.surveys.values() for file in s.other_files)
        for package, version in sorted(set(filter(None, map(release_of, files)))):
            nightly = self.release.packages.get(package)
            if nightly and nightly < version and not version.is_devrelease:
                yield (
                    f"{package} {version} is published, so installers would pass over the nightly "
                    f"{nightly}. Tag that release, or raise the project's version."
                )

    def _is_first_release(self, index: StaticIndex) -> bool:
        """As far as the other destinations show. With no other, only a local index can show it."""
        if list(self.destinations) == [index]:
            return not index.is_served
        return not has_earlier_release(self.release, self.destinations)

    def _check_contents(self, name: str, place: Destination) -> Check:
        # What it held a moment ago has shaped this release, so a later answer is too late.
        if error := self.holdings.unread.get(place.name):
            raise error
        survey = self.destinations.surveys[place.name] = place.survey()
        fix = "remove it here to keep that one, or release a new version."
        if (github := self.destinations.github) is place and github and github.is_draft:
            fix = "remove it here to keep that one, or delete the draft that a cut run left."
        conflicts = (
            f"{file.name} is published there with other bytes. A published name never "
            f"changes: {fix}"
            for file in place.files
            if self.destinations.action(file, place) == "conflict"
        )
        problems = [*survey.problems, *conflicts]
        if survey.pending and not problems:
            return Check(name, "skipped", survey.pending)
        return Check.of(name, problems, survey.remarks)

    def _check_losses(self, name: str, accepted: Sequence[str]) -> Check:
        problems, remarks, compared = [], [], dict[str, Version]()
        for old, new in self._release_pairs(accepted):
            package, last = old[0].wheel.name, old[0].wheel.release
            since, compared[package] = f"{package} {last}", max(last, compared.get(package, last))
            remarks.append(f"Compared with {since}.")
            for loss, where in find_losses(old, new).items():
                if is_accepted(loss, accepted):
                    remarks.append(f"Accepted: {loss.what} is gone from {where}.")
                else:
                    problems.append(
                        f"{since} had {loss.what}, which is gone from {where}. Bring it back, or "
                        f"accept that with --accept-loss {loss.word}, or in the matrix."
                    )
        taken_over = self.destinations.index.taken_over if self.destinations.index else {}
        for package, version in self.release.packages.items():
            if old_files := previous_release(taken_over, package, version):
                last = WheelName.parse(old_files[0]).release
                if package not in compared or compared[package] < last:
                    remarks.append(
                        f"Not compared with {package} {last}, which only the pages that were "
                        "taken over list. `wheelmill diff` compares wheels that you download."
                    )
        return self.destinations.verdict(name, problems, remarks or ["This is the first release."])

    def _release_pairs(self, accepted: Sequence[str]) -> Iterator[tuple[list[Entry], list[Entry]]]:
        """The previous release's wheels and all of this one's, as each destination has them."""
        release, surveys = self.release, self.destinations.surveys
        known: dict[str, Entry] = {}
        # The index first: its catalog saves the others from downloading.
        for place in reversed([place for place in self.destinations if place.name in surveys]):
            sent = [release.entries[file.name] for file in place.files if file in release.wheels]
            others = surveys[place.name].other_files
            for package, version in release.packages.items():
                files = previous_release(others, package, version)
                known |= {file: place.read_wheel(file) for file in files if file not in known}
                if not (old := [known[file] for file in files]):
                    continue
                new = [entry for entry in sent if entry.wheel.name == package]
                published = _wheels_of(others, package).get(version, [])
                new += [known[file] for file in published if file in known]
                # A published wheel that no catalog describes is read only while it could matter.
                for file in (file for file in published if file not in known):
                    if all(is_accepted(loss, accepted) for loss in find_losses(old, new)):
                        break
                    known[file] = place.read_wheel(file)
                    new.append(known[file])
                yield old, new


def _copy_problems(release: Release) -> Iterator[str]:
    """The gate's errors, but for those of the source, which had its own turn."""
    sources = {file.name: file for file in release.wheels}
    for copy in release.copies:
        if errors := judged(release, copy).errors:
            source = sources.get(read_auto_entry(copy).source)
            inherited = {error.code for error in judged(release, source).errors} if source else ()
            for error in (error for error in errors if error.code not in inherited):
                yield f"{copy.name}: {error} To go without copies, set `auto: false` under 'index'."


def _attempt(name: str, check: Callable[[str, Any], Check], subject: object) -> Check:
    try:
        return check(name, subject)
    except UnreachableError as error:
        return Check(name, "skipped", (str(error),))
    except WheelmillError as error:
        return Check.of(name, [str(error)])


def _check_pages(name: str, index: StaticIndex) -> Check:
    return Check.of(name, filter(None, [index.why_not_deployable()]))


def _check_login(name: str, repository: Repository) -> Check:
    repository.check_login()
    return Check(name, "passed")


def _insisted_on(check: Check) -> Check:
    return replace(check, outcome="failed") if check.outcome == "skipped" else check


def previous_release(files: Iterable[str], package: str, version: Version) -> list[str]:
    """The wheels of the last release before `version`. Pre-releases count if there is no other."""
    releases = _wheels_of(files, package)
    earlier = (release for release in releases if release < version and not is_nightly(release))
    last = max(earlier, key=lambda release: (not release.is_prerelease, release), default=None)
    return releases[last] if last else []


def _wheels_of(files: Iterable[str], package: str) -> dict[Version, list[str]]:
    releases: dict[Version, list[str]] = {}
    for file, wheel in wheels_among(files).items():
        if wheel.name == package and not wheel.is_auto:
            releases.setdefault(wheel.release, []).append(file)
    return releases


def find_losses(old: Sequence[Entry], new: Sequence[Entry]) -> dict[Loss, str]:
    """Each with where it is gone from: the release, or one index, since users stay with one."""
    losses = dict.fromkeys(_lost(old, new), "the release")
    for index in sorted({e.wheel.index_name for e in old} & {e.wheel.index_name for e in new}):
        before, after = ([e for e in side if e.wheel.index_name == index] for side in (old, new))
        for loss in _lost(before, after):
            losses.setdefault(loss, index)
    return losses


def _lost(old: Sequence[Entry], new: Sequence[Entry]) -> Iterator[Loss]:
    for platform in platforms_of(tag for entry in old for tag in entry.wheel.tags):
        before, after = (
            [e.profile for e in side if platform in e.wheel.platforms] for side in (old, new)
        )
        where = "in the pure wheel" if platform == ANY_PLATFORM else f"on {platform}"
        for change in compare(before, after):
            for loss in change.losses:
                placed = replace(loss, what=f"{loss.what} {where}")
                yield loss if change.kind == "platform" else placed


def is_accepted(loss: Loss, words: Collection[str]) -> bool:
    return loss.word in map(_normalised, words)


def _normalised(word: str) -> str:
    with suppress(InputError):
        return str(parse_targets(word)[0].arch.plain)
    with suppress(InputError):
        return str(parse_platform(word))
    return word.lower()
