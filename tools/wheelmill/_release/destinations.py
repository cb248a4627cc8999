"""Where a release goes, and in which order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wheelmill._base.calls import Reporter
from wheelmill._index.entry import METADATA_SUFFIX
from wheelmill._project.matrix import Matrix
from wheelmill._release.gh import Api, find_repository
from wheelmill._release.github import GithubRelease
from wheelmill._release.model import Check, Destination, Release, Survey
from wheelmill._release.nightly import GithubNightly
from wheelmill._release.repository import Repository
from wheelmill._release.static_index import StaticIndex
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.pack import read_metadata


@dataclass(frozen=True)
class Destinations:
    github: GithubRelease | None
    repository: Repository | None
    index: StaticIndex | None
    leave_draft: bool
    nightlies_kept: int
    surveys: dict[str, Survey] = field(default_factory=dict)  # of each that could be read

    def __iter__(self) -> Iterator[Destination]:
        return (place for place in (self.github, self.repository, self.index) if place)

    def taking(self, file: str) -> list[str]:
        """The names of those that a file goes to."""
        takes = {
            self.github: True,
            self.repository: self.repository and self.repository.takes(file),
            self.index: file.endswith(".whl"),
        }
        return [place.name for place in takes if place and takes[place]]

    @property
    def index_waits(self) -> bool:
        """Nobody can download from a draft."""
        is_draft = self.github and self.leave_draft and not self.github.is_public
        return bool(is_draft and self.index and self.index.links_to_github)

    def action(self, file: DistFile, place: Destination) -> str:
        """What an upload does about that file there."""
        survey = self.surveys.get(place.name)
        if survey and file.name in survey.published:
            return "skip" if survey.published[file.name] == file.sha256 else "conflict"
        if place is not self.index:
            return "upload"
        return "wait" if self.index_waits else "add"

    def verdict(self, name: str, problems: Sequence[str], remarks: Sequence[str]) -> Check:
        """Of a check that must see every destination before it can pass."""
        unread = [place.name for place in self if place.name not in self.surveys]
        if unread and not problems:
            return Check(name, "skipped", (f"These could not be read: {', '.join(unread)}.",))
        return Check.of(name, problems, dict.fromkeys(remarks))

    def upload(self, reporter: Reporter) -> None:
        """A draft can be undone, so it goes first. The index sends users to the rest: last."""
        github, repository, index = self.github, self.repository, self.index
        if index and not self.index_waits:
            index.gather_earlier_files()
        if github:
            github.upload(self.surveys[github.name], reporter)
        if repository:
            repository.upload(self.surveys[repository.name], reporter)
        if github and not self.leave_draft:
            github.make_public()
        if index and not self.index_waits:
            addresses = {}
            if github and index.links_to_github:
                addresses = github.download_addresses(reporter)
            index.write(addresses, reporter)
        if isinstance(github, GithubNightly):
            github.remove_expired(
                self.nightlies_kept, index.linked_names if index else (), reporter
            )


def open_destinations(
    matrix: Matrix,
    release: Release,
    scratch: Path,
    reporter: Reporter,
    earlier: Destinations | None = None,
) -> Destinations:
    """`earlier` are the same destinations, once they have been asked what they hold."""
    section = matrix.spec.release
    repository = None
    if section.repository and release.is_nightly and not section.repository.nightly:
        message = "The repository gets no nightlies. Set `nightly: true` there to send them."
        reporter.note_once(message, message)
    elif section.repository:
        repository = Repository(
            section.repository, release, earlier.repository if earlier else None
        )
    feeds_index = bool(section.index and section.index.files == "github")
    root, files, copies = matrix.document.path.parent, release.files, release.copies
    # These go first, since they also mark a wheel with no record as one that is for the index.
    if feeds_index:
        files = (*_metadata_files((*release.wheels, *copies), scratch), *files, *copies)
    elif section.index:
        files = (*_metadata_files(release.extras, scratch), *files)
    slug = (section.github and section.github.repository) or find_repository(matrix.root)
    kind = GithubNightly if release.is_nightly else GithubRelease
    github = kind(slug, release, files, feeds_index, Api(reporter))
    index = None
    if section.index:
        find_pages = github.pages_address
        index = StaticIndex(section.index, release, root, find_pages, copies, section.nightly)
    leave_draft = bool(section.github and section.github.state == "draft")
    destinations = Destinations(
        github if section.github else None, repository, index, leave_draft, section.nightly.keep
    )
    if not any(destinations):
        raise matrix.document.error(
            "missing-key",
            ("release",),
            "This release has no destination. Add a 'release' section with 'repository', "
            "'github' or 'index', such as `release: {index: site}`.",
        )
    return destinations


def _metadata_files(wheels: Sequence[DistFile], scratch: Path) -> Iterator[DistFile]:
    """Installers look for a wheel's metadata at the wheel's own address (PEP 658)."""
    for wheel in wheels:
        path = scratch / (wheel.name + METADATA_SUFFIX)
        path.write_bytes(read_metadata(wheel.path))
        yield DistFile.read(path)
