"""Every check, for every destination, before the first byte leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wheelmill._base.errors import WheelmillError
from wheelmill._base.http import UnreachableError
from wheelmill._base.reporter import Reporter
from wheelmill._index.entry import Entry
from wheelmill._project.release_schema import GpuDemand
from wheelmill._release.contents import check_tag, check_with_twine, commit_problems, file_problems
from wheelmill._release.destinations import Destinations
from wheelmill._release.evidence import evidence_problems
from wheelmill._release.losses import find_losses, is_accepted, previous_release
from wheelmill._release.model import Check, Destination, Release, Survey


@dataclass(frozen=True)
class Conditions:
    gpu_demands: Sequence[GpuDemand]
    accepted_losses: Sequence[str]
    new_index: bool
    upload: bool


@dataclass(frozen=True)
class Preflight:
    checks: tuple[Check, ...]
    surveys: Mapping[str, Survey]  # of each destination that could be read

    @property
    def ok(self) -> bool:
        return all(check.outcome != "failed" for check in self.checks)


def preflight(
    release: Release, destinations: Destinations, conditions: Conditions, reporter: Reporter
) -> Preflight:
    """A dry run may skip a check, and says so. For an upload, a skipped check has failed."""
    checks = [
        Check.of("files", file_problems(release)),
        Check.of("commit", commit_problems(release)),
        check_tag(release),
        Check.of("evidence", evidence_problems(release, conditions.gpu_demands)),
        check_with_twine(release),
    ]
    surveys: dict[str, Survey] = {}
    for destination in destinations:
        if destinations.index and destination is destinations.index:
            is_first = _is_first_release(destinations, surveys)
            destinations.index.may_be_new = conditions.new_index or is_first
        checks.append(Check.of(f"{destination.name} rules", destination.broken_rules()))
        with reporter.step(f"Reading {destination.address}"):
            survey = partial(_check_contents, destination, surveys)
            checks.append(_attempt(f"{destination.name} contents", survey))
    with reporter.step("Comparing with the previous release"):
        compare = partial(_check_losses, release, destinations, surveys, conditions.accepted_losses)
        checks.append(_attempt("losses", compare))
    if conditions.upload:
        checks = [_insisted_on(check) for check in checks]
    if destinations.repository:
        if conditions.upload and all(check.outcome == "passed" for check in checks):
            login = destinations.repository.check_login
            checks.append(_insisted_on(_attempt("repository login", partial(_passes, login))))
        else:
            reason = "It is tried with --upload, once all else has passed."
            checks.append(Check("repository login", "skipped", (reason,)))
    return Preflight(tuple(checks), surveys)


def _attempt(name: str, check: Callable[[str], Check]) -> Check:
    try:
        return check(name)
    except UnreachableError as error:
        return Check(name, "skipped", (str(error),))
    except WheelmillError as error:
        return Check.of(name, [str(error)])


def _passes(action: Callable[[], None], name: str) -> Check:
    action()
    return Check(name, "passed")


def _insisted_on(check: Check) -> Check:
    return replace(check, outcome="failed") if check.outcome == "skipped" else check


def _is_first_release(destinations: Destinations, surveys: Mapping[str, Survey]) -> bool:
    """As far as the other destinations show. With no other, a local folder is its own witness."""
    others = [place.name for place in destinations if place is not destinations.index]
    if not others:
        return bool(destinations.index and not destinations.index.is_served)
    files = [file for name in others if name in surveys for file in surveys[name].other_files]
    return not any(file.endswith(".whl") for file in files)


def _check_contents(destination: Destination, surveys: dict[str, Survey], name: str) -> Check:
    survey = surveys[destination.name] = destination.survey()
    conflicts = (
        f"{file.name} is published there with other bytes. A published name never "
        "changes: use the dist/ that was published, or release a new version."
        for file in destination.files
        if survey.published.get(file.name, file.sha256) != file.sha256
    )
    problems = [*survey.problems, *conflicts]
    if survey.pending and not problems:
        return Check(name, "skipped", survey.pending)
    return Check.of(name, problems, survey.remarks)


def _check_losses(
    release: Release,
    destinations: Destinations,
    surveys: Mapping[str, Survey],
    accepted: Sequence[str],
    name: str,
) -> Check:
    problems, remarks = [], []
    for old, new in _release_pairs(release, destinations, surveys):
        since = f"{old[0].wheel.name} {old[0].wheel.release}"
        remarks.append(f"Compared with {since}.")
        for loss, where in find_losses(old, new).items():
            if is_accepted(loss, accepted):
                remarks.append(f"Accepted: {loss.what} is gone from {where}.")
            else:
                problems.append(
                    f"{since} had {loss.what}, which is gone from {where}. Bring it back, or "
                    f"accept that with --accept-loss {loss.word}, or 'accept-loss' in the matrix."
                )
    if problems:
        return Check.of(name, problems)
    if unread := [place.name for place in destinations if place.name not in surveys]:
        return Check(name, "skipped", (f"These could not be read: {', '.join(unread)}.",))
    return Check(name, "passed", tuple(dict.fromkeys(remarks)) or ("This is the first release.",))


def _release_pairs(
    release: Release, destinations: Destinations, surveys: Mapping[str, Survey]
) -> Iterator[tuple[list[Entry], list[Entry]]]:
    """The previous wheels and the new ones, as the users of each destination see them."""
    known: dict[str, Entry] = {}
    # The index first: its catalog saves the others from downloading.
    for place in reversed([place for place in destinations if place.name in surveys]):
        for package in release.packages:
            files = previous_release(surveys[place.name].other_files, package, release.version)
            known |= {file: place.read_wheel(file) for file in files if file not in known}
            sent = filter(None, (release.entries.get(file.name) for file in place.files))
            new = [entry for entry in sent if entry.wheel.name == package]
            if files:
                yield [known[file] for file in files], new
