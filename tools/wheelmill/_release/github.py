"""A GitHub release. It stays a draft until every file is there."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wheelmill._base import http
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import sha256_file
from wheelmill._base.http import UnreachableError, attempts
from wheelmill._base.units import format_size
from wheelmill._index.catalog import Entry
from wheelmill._release import gh
from wheelmill._release.model import Release, Survey, fetched
from wheelmill._targets.hosting import GITHUB_MAX_SIZE
from wheelmill._wheel.evidence import DistFile

_MAX_ASSETS = 1000
_DOWNLOAD_PATIENCE = 300  # seconds
_UNCHANGED_NAME = re.compile(r"[\w.+-]+", re.ASCII)

Json = dict[str, Any]


class GithubRelease:
    name = "github"
    holds_every_wheel = lists_oldest_first = True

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
        self._page: Json | None = None
        self._other_assets: dict[str, Json] = {}

    @property
    def address(self) -> str:
        return f"release {self._release.tag} of {self._slug or 'a repository that is not known'}"

    @property
    def is_public(self) -> bool:
        return bool(self._page and not self._page["draft"])

    @property
    def _api(self) -> str:
        if not self._slug:
            raise UnreachableError(
                "The remote 'origin' is not on GitHub, and GITHUB_REPOSITORY is not set. "
                "Name it under 'release' in the matrix: `github: {repository: OWNER/NAME}`."
            )
        return f"repos/{self._slug}"

    def broken_rules(self) -> Iterator[str]:
        if len(self.files) > _MAX_ASSETS:
            yield f"A GitHub release holds {_MAX_ASSETS} files, not {len(self.files)}. Plan fewer."
        for file in self.files:
            if file.size > GITHUB_MAX_SIZE:
                size = format_size(file.size)
                yield f"{file.name} is {size}, and GitHub stops at 2 GiB. Split its GPU group."
            if not _UNCHANGED_NAME.fullmatch(file.name):
                yield f"GitHub would rename {file.name}. Use a version with no epoch."

    def survey(self) -> Survey:
        try:
            is_private = self._gh.get(self._api)["private"]
        except gh.NotFoundError:
            message = f"GitHub shows this login no repository {self._slug}. Check name and token."
            raise StepError(message) from None
        pages = self._gh.get_all(f"{self._api}/releases")
        # Drafts are found only by listing, and several can share a tag.
        ours = [page for page in pages if page["tag_name"] == self._release.tag]
        self._page = min(ours, key=lambda page: (page["draft"], page["id"]), default=None)
        pages.sort(key=lambda page: page["id"])
        others = (page for page in pages if page not in ours and not page["draft"])
        assets = (asset for page in others for asset in page["assets"])
        self._other_assets = {a["name"]: a for a in assets if a["state"] == "uploaded"}
        published = self._hashes()
        problems, pending, release = [], [], self._release
        if release.is_tagged or release.is_nightly:
            if not (commit := self._pushed_commit()):
                what = "this commit" if release.is_nightly else f"the tag {release.tag}"
                pending.append(f"GitHub does not have {what}. Push it.")
            elif commit != release.commit:
                problems.append(f"On GitHub the tag {release.tag} is at another commit. Fetch it.")
        if is_private and self._feeds_index:
            problems.append(
                f"{self._slug} is private, so the index cannot link to its files. "
                "Set `files: beside` under 'index'."
            )
        if self._page and self._page.get("immutable") and len(published) < len(self.files):
            problems.append(f"The {self.address} is immutable, and lacks files. Use a new version.")
        return Survey(published, tuple(self._other_assets), tuple(problems), tuple(pending))

    def read_wheel(self, name: str) -> Entry:
        with fetched(self, name) as wheel:
            return Entry.of(wheel)

    def download(self, name: str, path: Path) -> None:
        self._gh.download(self._asset_endpoint(self._other_assets[name]), path)

    def address_of(self, name: str) -> str:
        return str(self._other_assets[name]["browser_download_url"])

    def upload(self, survey: Survey, reporter: Reporter) -> None:
        page = self._page = self._page or self._create_draft()
        missing = {a.name: a for a in self.files if a.name not in survey.published}
        for asset in self._assets():
            # An upload that was cut leaves a stub, which blocks its name.
            if asset["name"] in missing and asset["state"] != "uploaded":
                self._gh.delete(self._asset_endpoint(asset))
        for name, file in missing.items():
            with reporter.step(f"Uploading {name} to GitHub"):
                file.require_unchanged()
                url = f"{page['upload_url'].partition('{')[0]}?name={quote(name, safe='')}"
                self._gh.upload(url, file.path)
        with reporter.step("Confirming GitHub's hashes"):
            published = self._hashes()
            for file in self.files:
                if published.get(file.name) != file.sha256:
                    raise StepError(
                        f"GitHub does not hold the bytes of {file.name}. "
                        f"Delete that file from the {self.address}, and run again."
                    )

    def make_public(self) -> None:
        if self._page and self._page["draft"]:
            # "legacy" goes by version, so a fix to an old series does not become the latest.
            fields = {"draft": False, "tag_name": self._release.tag, "make_latest": "legacy"}
            self._page = self._gh.send("PATCH", f"{self._api}/releases/{self._page['id']}", fields)

    def download_addresses(self, reporter: Reporter) -> dict[str, str]:
        """Once anyone can download every file, which is a while after the release went public."""
        addresses: dict[str, str] = {}
        with reporter.step("Waiting for GitHub to serve the files"):
            for _ in attempts(_DOWNLOAD_PATIENCE):
                listed = {asset["name"]: asset["browser_download_url"] for asset in self._assets()}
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
        except gh.NotFoundError:
            raise StepError(
                f"GitHub Pages is not set up for {self._slug}. In its settings, under Pages, "
                "choose GitHub Actions as the source."
            ) from None

    def _create_draft(self) -> Json:
        release = self._release
        fields: Json = {
            "tag_name": release.tag,
            "name": release.tag,
            "draft": True,
            "prerelease": release.version.is_prerelease,
            "generate_release_notes": not release.is_nightly,
        }
        # It says where to make a missing tag. GitHub then wants leave to change workflows if that
        # commit's differ from the default branch's, which a workflow's own token never has.
        if release.is_nightly:
            fields["target_commitish"] = release.commit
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

    def _assets(self) -> list[Json]:
        return (
            self._gh.get_all(f"{self._api}/releases/{self._page['id']}/assets")
            if self._page
            else []
        )

    def _asset_endpoint(self, asset: Json) -> str:
        return f"{self._api}/releases/assets/{asset['id']}"

    def _hashes(self) -> dict[str, str]:
        names = {file.name for file in self.files}
        complete = (asset for asset in self._assets() if asset["state"] == "uploaded")
        return {asset["name"]: self._hash(asset) for asset in complete if asset["name"] in names}

    def _hash(self, asset: Json) -> str:
        algorithm, _, value = str(asset.get("digest")).partition(":")
        if algorithm == "sha256":
            return value
        # Older servers give no digest.
        with tempfile.TemporaryDirectory() as folder:
            self._gh.download(self._asset_endpoint(asset), path := Path(folder, "asset"))
            return sha256_file(path)


def _is_served(url: str | None) -> bool:
    """A draft's files have addresses of another form, which the API may give for a while yet."""
    if not url or "/untagged-" in url:
        return False
    try:
        with http.request("GET", url) as response:
            return response.ok
    except UnreachableError:
        return False
