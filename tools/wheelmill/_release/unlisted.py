"""Releases that other destinations hold and the index lacks, as after a failed deployment."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from packaging.version import Version

from wheelmill._base.calls import Reporter
from wheelmill._index.catalog import Entry
from wheelmill._release.destinations import Destinations
from wheelmill._release.model import Check, Release, Store, fetched
from wheelmill._release.static_index import StaticIndex
from wheelmill._targets.label import WheelName, wheels_among
from wheelmill._wheel.evidence import DistFile


def has_earlier_release(release: Release, destinations: Destinations) -> bool:
    """One that wheelmill built. What a project published before that was never in an index."""
    for store in _stores(destinations):
        wheels = wheels_among(destinations.surveys[store.name].other_files)
        ours = [file for file in wheels if wheels[file].name in release.packages]
        if ours:
            with fetched(store, max(ours, key=lambda file: wheels[file].release)) as newest:
                if _is_for_an_index(newest):
                    return True
    return False


def keep_unlisted(
    release: Release,
    destinations: Destinations,
    reporter: Reporter,
    name: str,
    accepted: Collection[str],
) -> Check:
    """Add them to the index where a destination has them whole. Otherwise the check fails."""
    index, problems, remarks = destinations.index, [], []
    assert index
    listed = index.earlier
    seen = {*release.planned, *(entry.file for entry in listed)}
    for store in _stores(destinations):
        files = destinations.surveys[store.name].other_files
        is_whole = store.holds_every_wheel and (store.name == "github" or not index.links_to_github)
        for file, wheel in _since_the_index_began(listed, store, files):
            if file in seen:
                continue
            seen.add(file)
            what, word = f"{wheel.name} {wheel.release}", f"release-{wheel.release}"
            if word in accepted:
                remarks.append(f"Accepted: {what} stays out of the index.")
            elif not is_whole:
                problems.append(
                    f"The {store.name} has {what}, but the index does not, so its site was never "
                    f"deployed. Deploy that one first, or add its wheels with `wheelmill index "
                    f"DIST --output {index.folder}`, or accept that with --accept-loss {word}."
                )
            elif _restore(index, store, file, destinations.scratch, reporter):
                remarks.append(f"The index lacks {what}. It is restored from {store.address}.")
            else:
                remarks.append(f"{file} stays out of the index: no release of wheelmill made it.")
    return destinations.verdict(name, problems, remarks)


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
    for file, wheel in wheels_among(files).items():
        has_begun |= store.lists_oldest_first and file in names
        if has_begun or (wheel.name in first and wheel.release >= first[wheel.name]):
            yield file, wheel


def _restore(
    index: StaticIndex, store: Store, file: str, scratch: Path, reporter: Reporter
) -> bool:
    store.download(file, path := scratch / Path(file).name)
    if not _is_for_an_index(wheel := DistFile.read(path)):
        return False
    index.restore(wheel, store.address_of(file) if index.links_to_github else None, reporter)
    return True


def _is_for_an_index(wheel: DistFile) -> bool:
    return bool(wheel.facts.record and wheel.facts.record.publishable)
