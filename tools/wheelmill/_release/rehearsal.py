"""The lists that a dry run leaves in dist/, so that its files can be attested before they go."""

from collections.abc import Iterator

from wheelmill._base.files import write_text
from wheelmill._index.entry import METADATA_SUFFIX
from wheelmill._release.contents import REPOSITORY_FILE, SUBJECTS_FILE
from wheelmill._release.destinations import Destinations
from wheelmill._release.model import Destination, Release
from wheelmill._wheel.evidence import DistFile


def write_lists(release: Release, destinations: Destinations) -> None:
    repository = destinations.repository
    for_repository = _new_files(release, destinations, repository) if repository else []
    lists = {
        SUBJECTS_FILE: _subjects(release, destinations),
        REPOSITORY_FILE: [str(file.path.absolute()) for file in for_repository],
    }
    for name, lines in lists.items():
        if lines:
            write_text(release.dist / name, "".join(f"{line}\n" for line in lines))


def unrehearsed_files(release: Release, destinations: Destinations) -> Iterator[str]:
    path = release.dist / SUBJECTS_FILE
    rehearsed = path.read_text(encoding="utf-8", errors="replace").splitlines()
    for line in _subjects(release, destinations):
        if line not in rehearsed:
            yield (
                f"{line.split()[1]} is new or has changed since the dry run, so an attestation "
                f"would not cover it. Make the dry run again, or delete {path}."
            )


def _subjects(release: Release, destinations: Destinations) -> list[str]:
    files = (file for place in destinations for file in _new_files(release, destinations, place))
    return list(dict.fromkeys(f"{file.sha256}  {file.name}" for file in files))


def _new_files(release: Release, destinations: Destinations, place: Destination) -> list[DistFile]:
    """Not those that are fetched from another destination: this run cannot vouch for them."""
    return [
        file
        for file in place.files
        if destinations.action(file, place) in ("upload", "add")
        and file.name.removesuffix(METADATA_SUFFIX) not in release.fetched
    ]
