"""Nightlies on GitHub. They share one prerelease, from which old ones are removed.

Where that release is full or immutable, the next nightly opens another, and one that has nothing
left goes with its tag. No such tag has a digit, so setuptools-scm takes none for a version.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from packaging.version import Version

from wheelmill._base.calls import Reporter
from wheelmill._index.entry import METADATA_SUFFIX
from wheelmill._release import gh
from wheelmill._release.github import MAX_ASSETS, GithubRelease, Json
from wheelmill._release.model import NIGHTLY_TAG, release_of
from wheelmill._targets.label import expired_nightlies

_TAG = re.compile(rf"{NIGHTLY_TAG}(-[a-p]{{12}})?")
_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")


class GithubNightly(GithubRelease):
    _make_latest = "false"

    def _own_pages(self, pages: list[Json]) -> list[Json]:
        return [page for page in pages if _TAG.fullmatch(page["tag_name"])]

    def _choose_page(self, own: list[Json]) -> Json | None:
        held = {asset["name"] for page in own for asset in page["assets"]}
        room = MAX_ASSETS - sum(file.name not in held for file in self.files)
        is_open = (p for p in own if not p.get("immutable") and len(p["assets"]) <= room)
        page = max(is_open, key=lambda page: page["id"], default=None)
        self._tag = page["tag_name"] if page else self._new_tag() if own else NIGHTLY_TAG
        return page

    def _new_tag(self) -> str:
        """GitHub never gives out an immutable release's tag again, so it comes from the commit."""
        taken = {page["tag_name"] for page in self._pages}
        letters = str(self._release.commit).translate(_AS_LETTERS)
        tags = (f"{NIGHTLY_TAG}-{letters[start : start + 12]}" for start in range(28))
        return next((tag for tag in tags if tag not in taken), NIGHTLY_TAG)

    def _new_page(self) -> Json:
        # It says where to make the tag. GitHub then wants leave to change workflows if that
        # commit's differ from the default branch's, which a workflow's own token never has.
        return {
            "name": "Nightly builds",
            "prerelease": True,
            "target_commitish": self._release.commit,
            "body": "Builds of recent commits. Old ones are removed. The tag does not move.",
        }

    def make_public(self) -> None:
        try:
            super().make_public()
        except gh.NotFoundError:
            if self._tag != NIGHTLY_TAG:
                raise
            self._tag = self._new_tag()  # a deleted immutable release had the usual one
            super().make_public()

    def remove_expired(self, keep: int, linked: Collection[str], reporter: Reporter) -> None:
        """`linked` has the wheels that some index may still send users to."""
        pages = self._own_pages(self._gh.get_all(f"{self._api}/releases"))
        assets = {page["id"]: self._assets(page) for page in pages}
        names = {asset["name"] for page in pages for asset in assets[page["id"]]}
        releases = {name: release_of(name.removesuffix(METADATA_SUFFIX)) for name in names}
        versions: dict[str, set[Version]] = defaultdict(set)
        for package, version in filter(None, releases.values()):
            versions[package].add(version)
        expired = {(p, v) for p in versions for v in expired_nightlies(versions[p], keep)}
        expired -= {*map(release_of, linked), *self._release.packages.items()}
        for page in pages:
            old = [asset for asset in assets[page["id"]] if releases[asset["name"]] in expired]
            is_spent = len(old) == len(assets[page["id"]])
            if not old or (page.get("immutable") and not is_spent):
                continue
            with reporter.step(f"Removing {len(old)} files of old nightlies from GitHub"):
                if is_spent:
                    self._remove(page)
                else:
                    for asset in old:
                        self._gh.delete(self._asset_endpoint(asset))

    def _remove(self, page: Json) -> None:
        self._gh.delete(f"{self._api}/releases/{page['id']}")
        with suppress(gh.NotFoundError):  # a draft has no tag
            self._gh.delete(f"{self._api}/git/refs/tags/{page['tag_name']}")
