"""Which folders and pages list a wheel. It keeps each that it ever had."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product

from packaging.version import Version

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, listing
from wheelmill._index.catalog import Catalog, Shape, by_page
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._project.release_section import PAGE, IndexSection, check_place
from wheelmill._targets.cuda import Cuda, cuda_text
from wheelmill._targets.label import expired_nightlies, wheels_among
from wheelmill._targets.templates import (
    CUDA_PLACEHOLDERS,
    TORCH_PLACEHOLDERS,
    fill,
    has_placeholder,
)

# As in pt28cu128 and torch280cu128. Only a torch that is known says where its dots belong.
_TORCH_DIGITS = re.compile(r"(?<![a-z])(?:pt|torch)\.?(\d[\d.]*)")


def reshaped(catalog: Catalog, section: IndexSection, reporter: Reporter) -> Catalog:
    """A template that is not given stays as the site has it."""
    layout, find_links = section.layout, section.find_links
    shape = Shape(
        layout=layout or catalog.shape.layout, find_links=find_links or catalog.shape.find_links
    )
    new = catalog.model_copy(update={"shape": shape})
    if shape != catalog.shape and (left := sorted(_pages_led_to(catalog) - _pages_led_to(new))):
        reporter.note(
            f"The templates have changed, so {listing(left)} will get no new release. If users "
            "have those addresses, keep the earlier `layout`, or list both under `find-links`."
        )
    return new


def _pages_led_to(catalog: Catalog) -> set[str]:
    """Where its templates would put its wheels if those were new."""
    places = _Places(catalog)
    return set(by_page(places.given_to(e.listed_in((), ()), False) for e in catalog.wheels))


def placed(catalog: Catalog, entries: Iterable[Entry], nightlies: str | None = None) -> Catalog:
    """Add the entries, and give every wheel the places that the site's templates have for it.

    Those that are new go to the folder `nightlies`, if that is given.
    """
    listed = {entry.file: entry for entry in catalog.files}
    new: list[Entry] = []
    # A copy lies in the same part of the site as its source, so it goes last.
    for entry in sorted(entries, key=lambda entry: isinstance(entry, AutoEntry)):
        if known := listed.get(entry.file):
            entry = entry.model_copy(update={"indexes": known.indexes})
        else:
            source = listed.get(entry.source) if isinstance(entry, AutoEntry) else None
            entry = entry.model_copy(update={"nightly": source.nightly if source else nightlies})
            listed[entry.file] = entry
        new.append(entry)
    had_a_place = {entry.file for entry in catalog.files}
    catalog = catalog.adding(new)
    if catalog.shape == Shape():
        return catalog
    places = _Places(catalog)
    wheels = tuple(places.given_to(entry, entry.file in had_a_place) for entry in catalog.wheels)
    return catalog.model_copy(update={"wheels": wheels})


class _Places:
    def __init__(self, catalog: Catalog) -> None:
        self._shape = catalog.shape
        self._reserved = {entry.nightly for entry in catalog.wheels if entry.nightly}
        self._torches = {t for e in catalog.wheels for t in (*e.own_torches, *e.tested_torches)}
        self._series: dict[tuple[str, Version], set[tuple[int, ...]]] = {}
        for entry in catalog.wheels:
            series = self._series.setdefault((entry.wheel.name, entry.wheel.release), set())
            series.update(Version(torch).release[:2] for torch in entry.own_torches)

    def given_to(self, entry: Entry, had_a_place: bool) -> Entry:
        layout, indexes = self._shape.layout, entry.index_folders
        if layout:
            folders = self.filled(layout, entry) or [_fallback(layout, entry)]
            indexes = (*indexes, *folders) if had_a_place else tuple(folders)
        pages = (page for each in self._shape.find_links for page in self.filled(each, entry))
        return entry.listed_in(indexes, (*entry.pages, *pages))

    def filled(self, template: str, entry: Entry) -> list[str]:
        """There is none if the wheel lacks something that the template asks for."""
        by_cuda, by_torch, by_label = _axes(template)
        cudas = _cudas(entry, template) if by_cuda else [None]
        torches = self._torches_of(entry) if by_torch else [None]
        label = entry.wheel.label.text or entry.wheel.index_name
        places = []
        for cuda, torch in product(cudas, torches):
            place = fill(template, cuda, torch, label=label, name=entry.wheel.name)
            # Its version is higher than the all-GPU wheel's, so everybody would get it.
            if entry.label.names_a_group and (by_cuda or by_torch) and not by_label:
                end = r"(/index\.html|\.html|)$"
                place = re.sub(end, rf"-{entry.label.group}\1", place, count=1)
            places.append(check_place(place, self._reserved))
        return places

    def _torches_of(self, entry: Entry) -> list[str]:
        """Its own, and each other torch of the site that it is known to serve."""
        profile, own = entry.profile, entry.own_torches
        allowed = profile.torch[0] if profile.needs_torch else None
        others = {t for t in self._torches if not allowed or allowed.specifier.contains(t, True)}
        series = self._series[entry.wheel.name, entry.wheel.release]
        if entry.is_pure and not entry.label.text:
            return []
        if named := entry.label.torch or (own and Version(own[0])):
            others = {t for t in others if Version(t).release[:2] == named.release[:2]}
            others = {t for t in others if not Version(t).is_devrelease and not named.dev}
        elif found := _TORCH_DIGITS.search(entry.label.text):
            digits = found[1].replace(".", "")
            others = {t for t in others if digits in _spellings(t)}
        elif allowed and allowed.is_one_series:
            named = min(allowed.named)
        elif profile.torch_abi != "stable" and (series or profile.torch_abi):
            # It is built for one torch, like the rest of its release, and does not say which.
            others = {t for t in others if {Version(t).release[:2]} == series}
        first = [f"{named.major}.{named.minor}.{named.micro}"] if named else []
        return sorted({*own, *others}, key=Version) or first


def _axes(template: str) -> tuple[bool, bool, bool]:
    """Whether it tells wheels apart by CUDA version, by torch and by label."""
    cuda, torch = (has_placeholder(template, n) for n in (CUDA_PLACEHOLDERS, TORCH_PLACEHOLDERS))
    return cuda, torch, has_placeholder(template, ["label"])


def _spellings(torch: str) -> tuple[str, str]:
    return fill("{torch.short}", None, torch), fill("{torch.digits}", None, torch)


def _cudas(entry: Entry, template: str) -> list[Cuda | None]:
    """A lone None stands for the CPU."""
    profile = entry.profile
    if profile.cuda:
        is_too_vague = profile.cuda.minor is None and has_placeholder(template, ["cuda.short"])
        return [] if is_too_vague else [profile.cuda]
    uses_cuda = profile.uses_gpu or profile.linked_cuda or profile.brought_cuda
    is_plain = not (uses_cuda or entry.is_pure or entry.other_gpus)
    return [None] if entry.is_for_cpu or is_plain else []


def _fallback(layout: str, entry: Entry) -> str:
    """Its usual folder, in the one that holds all the others."""
    return posixpath.join(posixpath.dirname(layout.partition("{")[0]), entry.wheel.index_name)


def without_expired(catalog: Catalog, keep: int) -> Catalog:
    versions: dict[str, set[Version]] = {}
    for entry in catalog.wheels:
        if entry.nightly:
            versions.setdefault(entry.wheel.name, set()).add(entry.wheel.release)
    expired = {name: expired_nightlies(each, keep) for name, each in versions.items()}
    return catalog.expiring({name: str(max(each)) for name, each in expired.items() if each})


def check_places(catalog: Catalog, files: Collection[str]) -> list[str]:
    """What the maintainer should know of where these wheels went. A certain fault is an error."""
    shape, entries = catalog.shape, [entry for entry in catalog.wheels if entry.file in files]
    for template in filter(None, (shape.layout, *shape.find_links)):
        _require_one_cuda(catalog, template, entries)
    notes = [*_mixed_pages(catalog, entries), *_unyanked(catalog, entries)]
    lacking = "they do not tell which CUDA version or torch they are for"
    if shape.find_links and (left := [e.file for e in entries if not e.pages and not e.is_pure]):
        notes.append(f"No find-links page lists {listing(left)}: {lacking}.")
    old = [page for page, links in catalog.old.links.items() if any(x.file for x in links)]
    is_released = any(not entry.nightly for entry in entries)
    if is_released and old and not set(old) & set(by_page(catalog.wheels)):
        notes.append(
            f"No new wheel joins a page that was taken over, such as {old[0]}. If the users of "
            "those pages should get this release, set `layout` or `find-links` to match."
        )
    return notes


def _unyanked(catalog: Catalog, entries: Sequence[Entry]) -> Iterator[str]:
    """A yank is of files, so it does not reach those that join the version later."""
    old, files = catalog.old, {entry.file for entry in entries}
    yanks = {x.file: old.is_yanked(x) for links in old.links.values() for x in links if x.file}
    yanks |= {entry.file: entry.yanked is not None for entry in catalog.wheels}
    earlier: dict[tuple[str, Version], list[bool]] = {}
    for file, wheel in wheels_among(yanks).items():
        if file not in files or yanks[file]:
            earlier.setdefault((wheel.name, wheel.release), []).append(yanks[file])
    offered = {(e.wheel.name, e.wheel.release) for e in entries if e.yanked is None}
    for name, version in sorted(offered & set(earlier)):
        if all(earlier[name, version]):
            yield (
                f"The other wheels of {name} {version} are yanked, but the new ones are not. "
                f"To keep users from those too, yank {name}=={version} again."
            )


def _require_one_cuda(catalog: Catalog, template: str, entries: Sequence[Entry]) -> None:
    """A page for one torch is made for installs with no pin, and those would all get one CUDA."""
    if _axes(template) != (False, True, False):
        return
    places, cudas = _Places(catalog), dict[tuple[object, ...], set[str]]()
    releases = {(entry.wheel.name, entry.wheel.release) for entry in entries}
    for entry in catalog.wheels:
        if (release := (entry.wheel.name, entry.wheel.release)) in releases:
            for place, user in product(places.filled(template, entry), entry.audience):
                found = cudas.setdefault((*release, place, user), set())
                found.add(entry.other_gpus or cuda_text(entry.profile.cuda))
                if len(found) > 1:
                    raise InputError(
                        "conflict",
                        f"'{template}' puts the wheels of {entry.wheel.name} for "
                        f"{listing(sorted(found))} in {place}, where an installer would give "
                        "everybody the same one. Add {cuda.label} or {label} to it.",
                    )


def _mixed_pages(catalog: Catalog, entries: Sequence[Entry]) -> Iterator[str]:
    releases = {(entry.wheel.name, entry.wheel.release) for entry in entries}
    wheels = (e for e in catalog.wheels if (e.wheel.name, e.wheel.release) in releases)
    mixed: dict[str, Entry] = {}
    for page, listed in by_page(wheels).items():
        seen: dict[tuple[object, ...], Version] = {}
        for entry in (entry for entry in listed if entry.wheel.version.local):
            for user in entry.audience:
                key = (entry.wheel.name, entry.wheel.release, user)
                if seen.setdefault(key, entry.wheel.version) != entry.wheel.version:
                    mixed[page.removesuffix(f"/{PAGE}")] = entry
    if mixed:
        example = next(iter(mixed.values())).wheel
        yield (
            f"Several builds of one version share {listing(mixed)}. An installer takes the "
            f"highest label there, so users must pin one, as in {example.name}=={example.version}."
        )


def could_list(shape: Shape, page: str) -> bool:
    """Whether a new wheel can ever come to that page."""
    templates = [posixpath.normpath(f"{shape.layout or '{label}'}/{{name}}/{PAGE}")]
    parts = (re.split(r"\{[^{}]*\}", template) for template in (*templates, *shape.find_links))
    return any(re.fullmatch("[^/]+".join(map(re.escape, fixed)), page) for fixed in parts)
