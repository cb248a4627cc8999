"""Releases that other destinations hold and the index lacks, as after a failed deployment."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from wheelmill._base.calls import Reporter
from wheelmill._index.entry import Entry
from wheelmill._release.destinations import Destinations
from wheelmill._release.github import GithubRelease
from wheelmill._release.model import Check, Release, Store, fetched, release_of
from wheelmill._targets.label import WheelName, is_nightly, wheels_among
from wheelmill._wheel.evidence import DistFile


def has_earlier_release(release: Release, destinations: Destinations) -> bool:
    """One that wheelmill built. What a project published before that was never in an index."""
    for store in _stores(destinations):
        wheels = _released_wheels(destinations.surveys[store.name].other_files)
        earlier = (file for file in wheels if not release.includes(wheels[file]))
        ours = [file for file in reversed(list(earlier)) if wheels[file].name in release.packages]
        if ours:
            with fetched(store, max(ours, key=lambda file: wheels[file].release)) as newest:
                if _is_for_an_index(newest):
                    return True
    return False


def keep_unlisted(
    release: Release,
    destinations: Destinations,
    scratch: Path,
    reporter: Reporter,
    name: str,
    accepted: Collection[str],
) -> Check:
    """Add them to the index where a destination has them whole. Otherwise the check fails."""
    index, problems, remarks = destinations.index, [], []
    assert index
    listed, linked = index.earlier, [*(entry.file for entry in index.earlier), *index.taken_over]
    seen = {*(f.name for f in (*release.files, *release.copies)), *linked}
    indexed = set(map(release_of, linked))
    for store in _stores(destinations):
        files = destinations.surveys[store.name].other_files
        is_whole = store.holds_every_wheel and (store.name == "github" or not index.links_to_github)
        unlisted: dict[tuple[str, Version], list[str]] = {}
        for file, wheel in _since_the_index_began(listed, store, files):
            if file not in seen and (is_whole or not release.includes(wheel)):
                unlisted.setdefault((wheel.name, wheel.release), []).append(file)
                seen.add(file)
        for (package, version), names in unlisted.items():
            what, word = f"{package} {version}", f"release-{version}"
            if word in accepted:
                remarks.append(f"Accepted: {what} stays out of the index.")
            elif not is_whole and (package, version) in indexed:
                continue
            elif not (ours := _sent_for_an_index(store, names, release)):
                remarks.append(
                    f"{len(names)} wheels of {what} stay out of the index: "
                    "no release of wheelmill sent them."
                )
            elif not is_whole:
                problems.append(
                    f"The {store.name} has {what}, but the index does not, so its site was never "
                    f"deployed. Deploy that one first, or add its wheels with `wheelmill index "
                    f"DIST --output {index.folder}`, or accept that with --accept-loss {word}."
                )
            else:
                for file in ours:
                    store.download(file, path := scratch / Path(file).name)
                    copy = DistFile.read(path)
                    if _is_for_an_index(copy) or _is_extra(store, file, release):
                        address = store.address_of(file) if index.links_to_github else None
                        index.restore(copy, address, reporter)
                remarks.append(f"The index lacks {what}. It is restored from {store.address}.")
    return destinations.verdict(name, problems, remarks)


def _sent_for_an_index(store: Store, names: Sequence[str], release: Release) -> Sequence[str]:
    """Those of one version's unlisted wheels that may be ours. Few are downloaded to tell."""
    is_github = isinstance(store, GithubRelease)
    marked = [name for name in names if is_github and _is_extra(store, name, release)]
    # An addition comes after what other tools sent, and our own wheels after the extra ones.
    others = [name for name in reversed(names) if name not in marked]
    is_in_doubt = bool(release.matches) and not store.lists_oldest_first
    for name in others if is_in_doubt else others[:1]:
        with fetched(store, name) as wheel:
            if _is_for_an_index(wheel):
                return names
    return marked


def _is_extra(store: Store, name: str, release: Release) -> bool:
    """A repository keeps no mark, so there it is any wheel beside ours, if the matrix has such."""
    return store.was_sent_by_us(name) if isinstance(store, GithubRelease) else bool(release.matches)


def _released_wheels(files: Iterable[str]) -> dict[str, WheelName]:
    wheels = wheels_among(files)
    return {file: wheel for file, wheel in wheels.items() if not is_nightly(wheel.release)}


def _stores(destinations: Destinations) -> list[Store]:
    stores = (destinations.github, destinations.repository)
    return [store for store in stores if store and store.name in destinations.surveys]


def _since_the_index_began(
    listed: Collection[Entry], store: Store, files: Iterable[str]
) -> Iterator[tuple[str, WheelName]]:
    """Told by the order of upload where that is known, and by the index's first versions."""
    names, first = {entry.file for entry in listed}, dict[str, Version]()
    for known in (entry.wheel for entry in listed):
        first[known.name] = min(known.release, first.get(known.name, known.release))
    has_begun = False
    for file, wheel in _released_wheels(files).items():
        has_begun |= store.lists_oldest_first and file in names
        if has_begun or (wheel.name in first and wheel.release >= first[wheel.name]):
            yield file, wheel


def _is_for_an_index(wheel: DistFile) -> bool:
    return bool(wheel.facts.record and wheel.facts.record.publishable)
