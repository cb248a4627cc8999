"""A PyPI-style repository: written through twine, and read through its simple index."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pypi_simple import DistributionPackage
from twine import repository as twine_addresses
from twine.exceptions import NonInteractive, TwineException
from twine.settings import Settings
from twine.utils import DEFAULT_REPOSITORY, TEST_REPOSITORY

from wheelmill._base import http
from wheelmill._base.addresses import as_folder
from wheelmill._base.calls import Reporter
from wheelmill._base.environment import inherited_env, redacted
from wheelmill._base.errors import StepError
from wheelmill._base.http import attempts
from wheelmill._base.process import run
from wheelmill._base.units import format_size
from wheelmill._index.entry import Entry
from wheelmill._project.release_section import RepositorySection
from wheelmill._release import pypi_rules
from wheelmill._release.contents import ATTESTATION_SUFFIX
from wheelmill._release.model import Release, Survey, fetched
from wheelmill._release.simple import Links, LoginNeededError, is_same_server, read_links
from wheelmill._targets.hosting import PYPI_MAX_SIZE
from wheelmill._targets.label import wheels_among
from wheelmill._wheel.evidence import DistFile

_UPLOAD_ADDRESSES = {"pypi": DEFAULT_REPOSITORY, "testpypi": TEST_REPOSITORY}
_SITES = {
    DEFAULT_REPOSITORY: twine_addresses.WAREHOUSE_WEB,
    TEST_REPOSITORY: twine_addresses.TEST_WAREHOUSE,
}
# An index may take a while to list what it has accepted. PyPI's caches keep a page for ten minutes.
_PATIENCE, _PYPI_PATIENCE = 5, 660  # seconds
_NAME_IS_TAKEN = re.compile(r"already exists?|\b409 Conflict", re.IGNORECASE)
_CHUNK = 2**20


class Repository:
    name = "repository"
    lists_oldest_first = False

    def __init__(
        self, section: RepositorySection, release: Release, earlier: "Repository | None" = None
    ) -> None:
        """`earlier` has read what the repository holds."""
        self._section, self._release = section, release
        self.address = _UPLOAD_ADDRESSES.get(section.url, section.url)
        pypi_site = _SITES.get(as_folder(self.address))
        self._is_pypi = bool(pypi_site)
        self._simple = as_folder(section.simple or f"{pypi_site or as_folder(self.address)}simple")
        self._has_pypi_rules = self._is_pypi or section.rules == "pypi"
        self.holds_every_wheel = section.files == "all"
        self._reader: http.Login | None = earlier._reader if earlier else None
        self._links: Links = earlier._links if earlier else {}
        self.files = tuple(f for f in release.files if self.takes(f.name) and not self._keeps(f))

    def takes(self, name: str) -> bool:
        return self._is_for_it(name) and not self._why_left_out(name)

    def leaves_out(self, name: str) -> str | None:
        """Why a file that is meant for it does not go there."""
        return self._why_left_out(name) if self._is_for_it(name) else None

    def _is_for_it(self, name: str) -> bool:
        if not (wheel := wheels_among([name]).get(name)):
            return True
        return not wheel.is_auto and (self.holds_every_wheel or not wheel.version.local)

    def _why_left_out(self, name: str) -> str | None:
        """Of a file that the other destinations can serve, where it would stop a new release."""
        if not self._has_pypi_rules or name in self._links:
            return None
        if name not in self._release.planned and pypi_rules.name_refusals(name):
            return "PyPI refuses its label or its platform tag"
        if self._release.ref and pypi_rules.closed_since(name, self._links.values()):
            return f"PyPI takes no new file of a version after {pypi_rules.OPEN_FOR.days} days"
        return None

    def _keeps(self, file: DistFile) -> bool:
        """Its own copy of what other tools published, which may differ from the one fetched."""
        if file.name not in self._release.fetched or file.name not in self._links:
            return False
        return not (file.name in self._release.entries and file.facts.record)

    def holdings(self) -> Mapping[str, str | None]:
        self._links = self._read_project_pages()
        hashes = {name: link.digests.get("sha256", "") for name, link in self._links.items()}
        return {name: sha256.lower() or None for name, sha256 in hashes.items()}

    def broken_rules(self) -> Iterator[str]:
        limit = self._section.max_size or (PYPI_MAX_SIZE if self._has_pypi_rules else None)
        for file in self.files:
            if limit and file.size > limit:
                yield (
                    f"{file.name} is {format_size(file.size)}, over the repository's limit "
                    f"of {format_size(limit)}. Make a smaller variant the default, or get the "
                    "limit raised and set 'max-size'."
                )
            if self._has_pypi_rules and file.name in self._release.entries:
                yield from pypi_rules.wheel_refusals(file, is_private=not self._is_pypi)
            elif self._has_pypi_rules and file.path.suffix != ".whl":
                yield from pypi_rules.sdist_refusals(file, is_private=not self._is_pypi)

    def survey(self) -> Survey:
        published = self._published()
        others = (n for n, link in self._links.items() if n not in published and not link.is_yanked)
        cut = []
        # PyPI checks each upload's hash, and never gives a name out twice.
        for file in () if self._is_pypi else self.files:
            if published.get(file.name, file.sha256) != file.sha256:
                link = self._links[file.name]
                if _is_cut_short(link.url, self._login_for(link.url), file.path):
                    cut.append(file.name)
        new = [file for file in self.files if file.name not in published]
        late = pypi_rules.closed_releases(new, self._links.values()) if self._has_pypi_rules else ()
        whole = {name: sha256 for name, sha256 in published.items() if name not in cut}
        remarks = (
            f"{file.name} is not sent there: {reason}."
            for file in self._release.files
            if (reason := self.leaves_out(file.name))
        )
        problems = (*map(_advice_on_cut_upload, cut), *late)
        return Survey(whole, tuple(others), problems, remarks=tuple(remarks))

    def read_wheel(self, name: str) -> Entry:
        with fetched(self, name) as wheel:
            return Entry.of(wheel)

    def download(self, name: str, path: Path) -> None:
        url = self.address_of(name)
        http.download(url, path, self._login_for(url))

    def address_of(self, name: str) -> str:
        return self._links[name].url

    def check_login(self) -> None:
        """Offer no file. A server refuses a bad login before it notices that."""
        form = {":action": (None, "file_upload"), "protocol_version": (None, "1")}
        with http.request(
            "POST", self.address, login=self._login, allow_redirects=False, files=form
        ) as reply:
            status = reply.status_code
        if status in (401, 403):
            raise self._refusal(f"HTTP {status}")
        if status in (404, 405) or 300 <= status < 400:
            raise StepError(f"{self.address} takes no uploads (HTTP {status}). Correct its 'url'.")

    def upload(self, survey: Survey, reporter: Reporter) -> None:
        for file in self.files:
            if file.name not in survey.published:
                with reporter.step(f"Uploading {file.name} to the repository"):
                    self._send(file)
        with reporter.step("Confirming the repository's hashes"):
            self._confirm()

    def _send(self, file: DistFile) -> None:
        file.require_unchanged()
        attestation = Path(f"{file.path.absolute()}{ATTESTATION_SUFFIX}")
        command: list[str | Path] = [sys.executable, "-P", "-m", "twine", "--no-color", "upload"]
        command += ["--non-interactive", "--disable-progress-bar", "--repository-url", self.address]
        command += ["--attestations", attestation] if attestation.is_file() else []
        # twine would take an empty TWINE_PASSWORD, as an unset CI secret gives, for a password.
        env = {name: value for name, value in inherited_env().items() if value}
        env["COLUMNS"] = "10000"
        try:
            run([*command, file.path.absolute()], what=f"Uploading {file.name}", env=env)
        except StepError as error:
            # The answer may have been lost, or a killed run's twine may have got there first.
            with suppress(StepError):
                for _ in attempts(self._patience if _NAME_IS_TAKEN.search(str(error)) else 0):
                    if published := self._published().get(file.name):
                        break
                if published == file.sha256:
                    return
            message = redacted(str(error), self._login[1])
            raise StepError(f"{message}\nRun the same command again to go on from here.") from None

    @property
    def _patience(self) -> int:
        return _PYPI_PATIENCE if self._is_pypi else _PATIENCE

    def _confirm(self) -> None:
        for _ in attempts(self._patience):
            published = self._published()
            if len(published) == len(self.files):
                break
        for file in self.files:
            if file.name not in published:
                raise StepError(
                    f"{file.name} was accepted, but {self._simple} does not list it. "
                    "Check 'simple' under 'repository', or wait and run again."
                )
            if published[file.name] != file.sha256:
                raise StepError(
                    f"The repository holds other bytes than {file.path} under that name. "
                    "Remove the file there, or release a new version."
                )

    def _published(self) -> dict[str, str]:
        self._links = self._read_project_pages()
        names = {file.name for file in self.files}
        return {name: self._hash(self._links[name]) for name in names & self._links.keys()}

    def _read_project_pages(self) -> Links:
        try:
            addresses = (f"{self._simple}{name}/" for name in self._release.packages)
            pages = [read_links(address, self._reader) for address in addresses]
            is_new = all(page is None for page in pages)
            if is_new and not self._is_pypi and read_links(self._simple, self._reader) is None:
                raise StepError(
                    f"There is no simple index at {self._simple}, so uploads could not be "
                    "confirmed. Give its address as 'simple' under 'repository'."
                )
        except LoginNeededError as error:
            if not is_same_server(self._simple, self.address):
                raise StepError(
                    f"{self._simple} asks for a login ({error}), which is given to the upload's "
                    "own server only. Correct 'simple' under 'repository'."
                ) from None
            if self._reader:
                raise self._refusal(str(error)) from None
            self._reader = self._login
            return self._read_project_pages()
        return {name: link for page in pages for name, link in (page or {}).items()}

    def _hash(self, link: DistributionPackage) -> str:
        listed = link.digests.get("sha256", "").lower()
        return listed or http.hash_of(link.url, self._login_for(link.url))

    def _login_for(self, url: str) -> http.Login | None:
        return self._reader if is_same_server(url, self.address) else None

    @cached_property
    def _login(self) -> http.Login:
        """As twine finds it: in the environment, the keyring, or by trusted publishing."""
        try:
            settings = Settings(
                repository_url=self.address,
                username=os.environ.get("TWINE_USERNAME") or None,
                password=os.environ.get("TWINE_PASSWORD") or None,
                non_interactive=True,
            )
            return settings.username or "", settings.password or ""
        except NonInteractive:
            fix = "TWINE_USERNAME and TWINE_PASSWORD"
            if self._is_pypi:
                fix = "TWINE_PASSWORD to an API token, or publish from a trusted workflow"
            raise http.UnreachableError(f"No login for {self.address}. Set {fix}.") from None
        except (TwineException, OSError) as error:
            raise StepError(redacted(f"Cannot log in to {self.address}: {error}")) from None

    def _refusal(self, cause: str) -> StepError:
        return StepError(
            f"{self.address} refused the user name or password ({cause}). "
            "Correct TWINE_USERNAME and TWINE_PASSWORD."
        )


def _is_cut_short(url: str, login: http.Login | None, whole: Path) -> bool:
    """Whether the server kept only the start of our file, as pypiserver does of a cut upload."""
    with tempfile.TemporaryDirectory() as folder:
        http.download(url, published := Path(folder, "published"), login)
        with published.open("rb") as part, whole.open("rb") as ours:
            while chunk := part.read(_CHUNK):
                if chunk != ours.read(len(chunk)):
                    return False
            return bool(ours.read(1))


def _advice_on_cut_upload(file: str) -> str:
    """The upload protocol removes no single file, only all of one name and version."""
    return (
        f"The repository holds only the start of {file}, from an upload that was cut. "
        "Delete that file there, and run again."
    )
