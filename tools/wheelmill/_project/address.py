"""The ways to say where a project's sources are."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlsplit, urlunsplit

from packaging.utils import canonicalize_name

from wheelmill._base.errors import InputError
from wheelmill._targets.versions import parse_version

_PUBLISHED = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:={1,3}|@)\s*(v?\d[\w.!+-]*)", re.ASCII)
_URL = re.compile(r"(?i)(git\+)?(https?|ssh|git|file)://")
_SCP_LIKE = re.compile(r"(?:git\+)?([\w.-]+@[\w.-]+):(?!//)(.+)")
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".zip", ".whl", ".tar.bz2", ".tar.xz")
_GIT_EXAMPLE = "git+https://HOST/REPOSITORY.git@REVISION#subdirectory=FOLDER"


@dataclass(frozen=True)
class Published:
    """An sdist on the package index."""

    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


@dataclass(frozen=True)
class GitAddress:
    url: str
    revision: str = "HEAD"
    subfolder: str = ""

    def __str__(self) -> str:
        fragment = f"#subdirectory={self.subfolder}" if self.subfolder else ""
        return f"git+{self.url}@{self.revision}{fragment}"


Address = Path | Published | GitAddress


def parse_address(text: str, root: Path) -> Address:
    """A path is taken from `root`, and one that exists wins over every other reading."""
    text = text.strip()
    if scp_like := _SCP_LIKE.fullmatch(text):
        text = f"ssh://{scp_like[1]}/{scp_like[2].lstrip('/')}"
    if _URL.match(text):
        return _parse_git(text)
    if text and (path := root / os.path.expanduser(text)).exists():  # noqa: PTH111
        return path.resolve()
    if published := _PUBLISHED.fullmatch(text):
        return Published(canonicalize_name(published[1]), str(parse_version(published[2])))
    raise InputError(
        "cannot-read",
        f"{text} does not exist. Name a project's folder, its sdist, one published version as "
        f"NAME==VERSION, or a git address like {_GIT_EXAMPLE}.",
    )


def names_a_source(text: str, root: Path) -> bool:
    """Whether it is anything that `parse_address` reads, other than a folder."""
    is_remote = _URL.match(text) or _SCP_LIKE.fullmatch(text) or _PUBLISHED.fullmatch(text)
    return bool(is_remote or text.endswith(ARCHIVE_SUFFIXES)) and not (root / text).is_dir()


def inner_path(text: str, what: str) -> str:
    """A path that stays inside the folder that it starts from."""
    path = PurePosixPath(text.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        message = f"The {what} '{text}' leaves the project. Write a path inside it."
        raise InputError("bad-value", message)
    return "/".join(path.parts)


def _parse_git(text: str) -> GitAddress:
    try:
        parts = urlsplit(re.sub(r"(?i)^git\+", "", text))
    except ValueError:
        message = f"This is not a git address. Write one like {_GIT_EXAMPLE}."
        raise InputError("bad-address", message) from None
    if parts.password or (parts.username and parts.scheme.startswith("http")):
        raise InputError(
            "login-in-address",
            "This git address holds a login, which the lock and the wheel would show. "
            "Remove that part, and give the login to git's credential helper.",
        )
    if parts.path.endswith(ARCHIVE_SUFFIXES):
        message = f"{text} is a file, not a git repository. Download it, and give its path."
        raise InputError("bad-address", message)
    path, _, revision = parts.path.partition("@")
    options = parse_qs(parts.fragment, keep_blank_values=True)
    if set(options) - {"subdirectory", "egg"} or parts.query or revision.startswith("-"):
        message = f"{text} is not a git address. Write one like {_GIT_EXAMPLE}."
        raise InputError("bad-address", message)
    subfolder = inner_path(options.get("subdirectory", [""])[0], "subdirectory")
    url = urlunsplit((parts.scheme, parts.netloc, path.rstrip("/"), "", ""))
    return GitAddress(url, revision or "HEAD", subfolder)
