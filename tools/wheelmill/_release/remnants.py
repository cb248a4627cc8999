"""What a cut upload leaves on a server that, like pypiserver, keeps whatever part arrived."""

import tempfile
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from pypi_simple import DistributionPackage

from wheelmill._base import http
from wheelmill._release.model import Survey
from wheelmill._release.simple import Links
from wheelmill._wheel.dist import DistFile

_CHUNK = 2**20


def is_remnant(url: str, login: http.Login | None, whole: Path) -> bool:
    """Whether the published file is the start of ours, and no more."""
    with tempfile.TemporaryDirectory() as folder:
        http.download(url, published := Path(folder, "published"), login)
        with published.open("rb") as part, whole.open("rb") as ours:
            while chunk := part.read(_CHUNK):
                if chunk != ours.read(len(chunk)):
                    return False
            return bool(ours.read(1))


def plan_repair(
    survey: Survey, remnants: Collection[str], ours: Iterable[DistFile], listed: Links
) -> Survey:
    """The upload protocol removes no single file, only all of one name and version.

    So a remnant is removed only where every file that goes with it can be put back as it was.
    """
    intact = {a.name for a in ours if survey.published.get(a.name) == a.sha256}
    gone, problems, remarks = set(remnants), [], []
    for remnant in remnants:
        identity = _identity(listed[remnant])
        siblings = {file for file in listed if _identity(listed[file]) == identity}
        if siblings <= {*intact, *remnants}:
            gone |= siblings
            remarks.append(
                f"An upload of {remnant} was cut. That version's files there are removed, "
                "and sent again."
            )
        else:
            problems.append(by_hand(remnant))
    published = {name: sha256 for name, sha256 in survey.published.items() if name not in gone}
    return replace(survey, published=published, problems=tuple(problems), remarks=tuple(remarks))


def by_hand(remnant: str) -> str:
    return (
        f"The repository holds only the start of {remnant}, from an upload that was cut. "
        "Delete that file there, and run again."
    )


def remove(remnant: DistributionPackage, address: str, login: http.Login) -> None:
    """Servers differ in how they refuse this, so the caller looks at what is left."""
    name, version = _identity(remnant)
    form = {":action": (None, "remove_pkg"), "name": (None, name), "version": (None, version)}
    with http.request("POST", address, login=login, allow_redirects=False, files=form):
        pass


def _identity(file: DistributionPackage) -> tuple[str, str]:
    return canonicalize_name(file.project or ""), file.version or ""
