"""A GitHub release. It stays a draft until every file is there."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wheelmill._base import http
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import sha256_file
from wheelmill._base.http import UnreachableError, attempts
from wheelmill._base.units import format_size
from wheelmill._index.entry import METADATA_SUFFIX, Entry
from wheelmill._release import gh
from wheelmill._release.model import Release, Survey, fetched
from wheelmill._targets.hosting import GITHUB_MAX_SIZE
from wheelmill._wheel.evidence import DistFile

MAX_ASSETS = 1000
_DOWNLOAD_PATIENCE = 300  # seconds
_UNCHANGED_NAME = re.compile(r"[\w.+-]+", re.ASCII)

Json = dict[str, Any]


class NoPagesError(StepError):
    """The repository plainly has no site on GitHub Pages."""


class GithubRelease:
    name = "github"
    holds_every_wheel = lists_oldest_first = True
    # "legacy" goes by version, so a fix to an old series does not become the latest.
    _make_latest = "legacy"

    def __init__(
        self,
        slug: str | None,
        release: Release,
        files: tuple[DistFile, ...],
        feeds_index: bool,
        api: gh.Api,
    ) -> None:
        self._gh = api
        self._slug, self._release, self._feeds_index = slug, release, feeds_index
        self.files = files
        self._tag = release.tag
        self._is_private = False
        self._pages: list[Json] = []
        self._page: Json | None = None  # the one that new files go to
        self._held: dict[str, Json] = {}  # the assets that need no upload, wherever they lie
        self._other_assets: dict[str, Json] = {}

    @property
    def address(self) -> str:
        return f"release {self._tag} of {self._slug or 'a repository that is not known'}"

    @property
    def is_draft(self) -> bool:
        return bool(self._page and self._page["draft"])

    @property
    def is_public(self) -> bool:
        """With no page and nothing to send, none is made."""
        return not self.is_draft if self._page else all(f.name in self._held for f in self.files)

    @property
    def _api(self) -> str:
        if not self._slug:
            raise UnreachableError(
                "The remote 'origin' is not on GitHub, and GITHUB_REPOSITORY is not set. "
                "Name it under 'release' in the matrix: `github: {repository: OWNER/NAME}`."
            )
        return f"repos/{self._slug}"

    def broken_rules(self) -> Iterator[str]:
        if len(self.files) > MAX_ASSETS:
            yield f"A GitHub release holds {MAX_ASSETS} files, not {len(self.files)}. Plan fewer."
        for file in self.files:
            if file.size > GITHUB_MAX_SIZE:
                size = format_size(file.size)
                yield f"{file.name} is {size}, and GitHub stops at 2 GiB. Split its GPU group."
            if not _UNCHANGED_NAME.fullmatch(file.name):
                yield f"GitHub would rename {file.name}. Use a version with no epoch."

    def holdings(self) -> Mapping[str, str | None]:
        self._read()
        return {name: _listed_hash(asset) for name, asset in self._held.items()}

    def was_sent_by_us(self, wheel: str) -> bool:
        """For an index. A wheel of other tools has no record, but it gets a metadata file."""
        marker = wheel + METADATA_SUFFIX
        return marker in self._held or marker in self._other_assets

    def why_closed(self) -> str | None:
        if not (self._page and self._page.get("immutable")):
            return None
        return f"The {self.address} is immutable, and lacks files. Use a new version."

    def _read(self) -> None:
        try:
            self._is_private = self._gh.get(self._api)["private"]
        except gh.NotFoundError:
            message = f"GitHub shows this login no repository {self._slug}. Check name and token."
            raise StepError(message) from None
        self._pages = sorted(self._gh.get_all(f"{self._api}/releases"), key=lambda page: page["id"])
        own = self._own_pages(self._pages)
        self._page = self._choose_page(own)
        public = [page for page in self._pages if not page["draft"] and page is not self._page]
        # A farm's release shares files with its earlier ones.
        shared = (page for page in public if page in own or self._release.is_farm)
        held = _complete([*(a for page in shared for a in page["assets"]), *self._assets()])
        # A metadata file whose wheel never arrived is left from a cut, and is sent anew.
        self._held = {n: held[n] for n in held if n.removesuffix(METADATA_SUFFIX) in held}
        names = {file.name for file in self.files}
        assets = _complete([asset for page in public for asset in page["assets"]]) | self._held
        in_order = sorted(assets.values(), key=lambda asset: asset["id"])
        self._other_assets = {a["name"]: a for a in in_order if a["name"] not in names}

    def _own_pages(self, pages: list[Json]) -> list[Json]:
        """Drafts are found only by listing, and several can share a tag."""
        return [page for page in pages if page["tag_name"] == self._tag]

    def _choose_page(self, own: list[Json]) -> Json | None:
        return min(own, key=lambda page: (page["draft"], page["id"]), default=None)

    def survey(self) -> Survey:
        self._read()
        published = self._hashes()
        problems, pending, release = [], [], self._release
        if release.is_tagged or release.is_nightly:
            if not (commit := self._pushed_commit()):
                what = "this commit" if release.is_nightly else f"the tag {release.tag}"
                pending.append(f"GitHub does not have {what}. Push it.")
            elif commit != release.commit:
                problems.append(f"On GitHub the tag {release.tag} is at another commit. Fetch it.")
        if self._is_private and self._feeds_index:
            problems.append(
                f"{self._slug} is private, so the index cannot link to its files. "
                "Set `files: beside` under 'index'."
            )
        if new := len(self.files) - len(published):
            problems += filter(None, [self.why_closed()])
            there = len(_complete(self._page["assets"])) if self._page else 0
            if there and there + new > MAX_ASSETS:
                problems.append(
                    f"The {self.address} has {there} files, and GitHub stops at {MAX_ASSETS}. "
                    f"It has no room for {new} more: plan fewer, or use a new version."
                )
        return Survey(published, tuple(self._other_assets), tuple(problems), tuple(pending))

    def read_wheel(self, name: str) -> Entry:
        with fetched(self, name) as wheel:
            return Entry.of(wheel)

    def download(self, name: str, path: Path) -> None:
        asset = self._held.get(name) or self._other_assets[name]
        self._gh.download(self._asset_endpoint(asset), path)

    def address_of(self, name: str) -> str:
        return str(self._other_assets[name]["browser_download_url"])

    def upload(self, survey: Survey, reporter: Reporter) -> None:
        if not (missing := {a.name: a for a in self.files if a.name not in survey.published}):
            return
        page = self._page = self._page or self._create_draft()
        for asset in self._assets():
            # An upload that was cut leaves a stub, which blocks its name.
            is_stub = asset["state"] != "uploaded" or asset["name"].endswith(METADATA_SUFFIX)
            if asset["name"] in missing and is_stub:
                self._gh.delete(self._asset_endpoint(asset))
        for name, file in missing.items():
            with reporter.step(f"Uploading {name} to GitHub"):
                file.require_unchanged()
                url = f"{page['upload_url'].partition('{')[0]}?name={quote(name, safe='')}"
                self._gh.upload(url, file.path)
        with reporter.step("Confirming GitHub's hashes"):
            self._held |= _complete(self._assets())
            published = self._hashes()
            for file in self.files:
                if published.get(file.name) != file.sha256:
                    raise StepError(
                        f"GitHub does not hold the bytes of {file.name}. "
                        f"Delete that file from the {self.address}, and run again."
                    )

    def make_public(self) -> None:
        if self._page and self._page["draft"]:
            fields = {"draft": False, "tag_name": self._tag, "make_latest": self._make_latest}
            self._page = self._gh.send("PATCH", f"{self._api}/releases/{self._page['id']}", fields)

    def download_addresses(self, reporter: Reporter) -> dict[str, str]:
        """Once anyone can download every file, which is a while after the release went public."""
        addresses: dict[str, str] = {}
        with reporter.step("Waiting for GitHub to serve the files"):
            for _ in attempts(_DOWNLOAD_PATIENCE):
                assets = self._held | _complete(self._assets())
                listed = {name: asset["browser_download_url"] for name, asset in assets.items()}
                for name in (file.name for file in self.files if file.name not in addresses):
                    if not _is_served(listed.get(name)):
                        break
                    addresses[name] = listed[name]
                else:
                    return addresses
            raise StepError(
                f"The {self.address} is public, but GitHub does not serve {name} yet, so the "
                "index is not written. Run the same command again to go on from here."
            )

    def pages_address(self) -> str:
        try:
            return str(self._gh.get(f"{self._api}/pages")["html_url"])
        except UnreachableError:
            raise
        except StepError as error:
            # The same refusal comes where there is no site, and where the token may not see it.
            if self._gh.get(self._api).get("has_pages"):
                raise StepError(
                    f"GitHub does not tell this login where Pages serves {self._slug}. In a "
                    f"workflow, give the job `pages: read`. {error}"
                ) from None
            raise NoPagesError(
                f"GitHub Pages is not set up for {self._slug}. In its settings, under Pages, "
                "choose GitHub Actions as the source."
            ) from None

    def _new_page(self) -> Json:
        is_prerelease = self._release.version.is_prerelease
        return {"name": self._tag, "prerelease": is_prerelease, "generate_release_notes": True}

    def _create_draft(self) -> Json:
        fields = {"tag_name": self._tag, "draft": True, **self._new_page()}
        try:
            return dict(self._gh.send("POST", f"{self._api}/releases", fields))
        except gh.NotFoundError as error:
            raise StepError(f"{error} Check that the token may write to the repository.") from None

    def _pushed_commit(self) -> str | None:
        release = self._release
        ref = str(release.commit) if release.is_nightly else f"tags/{release.tag}"
        try:
            return str(self._gh.get(f"{self._api}/commits/{quote(ref)}")["sha"])
        except gh.NotFoundError:
            return None

    def _assets(self, page: Json | None = None) -> list[Json]:
        page = page or self._page
        return self._gh.get_all(f"{self._api}/releases/{page['id']}/assets") if page else []

    def _asset_endpoint(self, asset: Json) -> str:
        return f"{self._api}/releases/assets/{asset['id']}"

    def _hashes(self) -> dict[str, str]:
        held = (file.name for file in self.files if file.name in self._held)
        return {name: self._hash(self._held[name]) for name in held}

    def _hash(self, asset: Json) -> str:
        if listed := _listed_hash(asset):
            return listed
        # Older servers give no digest.
        with tempfile.TemporaryDirectory() as folder:
            self._gh.download(self._asset_endpoint(asset), path := Path(folder, "asset"))
            return sha256_file(path)


def _complete(assets: list[Json]) -> dict[str, Json]:
    return {asset["name"]: asset for asset in assets if asset["state"] == "uploaded"}


def _listed_hash(asset: Json) -> str | None:
    algorithm, _, value = str(asset.get("digest")).partition(":")
    return value if algorithm == "sha256" else None


def _is_served(url: str | None) -> bool:
    """A draft's files have addresses of another form, which the API may give for a while yet."""
    if not url or "/untagged-" in url:
        return False
    try:
        with http.request("GET", url) as response:
            return response.ok
    except UnreachableError:
        return False
