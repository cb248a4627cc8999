"""Where other machines can get this wheelmill. Its bare name on an index may be a stranger's."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from wheelmill._base.errors import InputError
from wheelmill._base.git import git_output, read_commit

_SCHEMES = ("https", "file", "git+https", "git+ssh", "git+file")
_ASK = "Give --wheelmill the git+https:// address of its repository, or a wheel's address or path."


def given_origin(text: str) -> str:
    if "://" in text:
        return _checked(text)
    path = Path(text).expanduser()
    is_its_file = path.is_file() and "wheelmill" in path.name
    if not is_its_file and not (path / "pyproject.toml").is_file():
        raise InputError(
            "unknown-origin",
            f"'{text}' is neither an address nor wheelmill's folder or file. {_ASK}",
        )
    return path.resolve().as_uri()


def installed_origin() -> str:
    return origin_from(distribution("wheelmill").read_text("direct_url.json"))


def origin_from(record: str | None) -> str:
    """`record` is the installer's direct_url.json, which an install by name does not have."""
    if not record:
        raise InputError(
            "unknown-origin", f"Nothing records where this wheelmill came from. {_ASK}"
        )
    fields = json.loads(record)
    url: str = fields["url"]
    if vcs := fields.get("vcs_info"):
        return _checked(f"{vcs['vcs']}+{url}@{vcs['commit_id']}")
    if not is_local(url):
        sha256 = fields.get("archive_info", {}).get("hashes", {}).get("sha256")
        return _checked(f"{url}#sha256={sha256}" if sha256 else url)
    path = Path(url2pathname(urlsplit(url).path))
    if not path.exists():
        raise InputError(
            "unknown-origin", f"This wheelmill came from {path}, which is gone. {_ASK}"
        )
    return _pushed_commit(path) or url


def is_local(origin: str) -> bool:
    return urlsplit(origin).scheme.endswith("file")


def _pushed_commit(folder: Path) -> str | None:
    """A clean clone whose commit is on its remote can be had from there."""
    commit = read_commit(folder) if (folder / ".git").exists() else None
    if not commit or commit.dirty:
        return None
    remote = git_output(folder, "remote", "get-url", "origin") or ""
    address = re.fullmatch(r"https://(?:[^/]*@)?(\S+)|git@(github\.com):(\S+)", remote)
    is_pushed = git_output(folder, "branch", "--remotes", "--contains", "HEAD", "origin/*")
    if not address or not is_pushed:
        return None
    return f"git+https://{'/'.join(filter(None, address.groups()))}@{commit.sha}"


def _checked(address: str) -> str:
    """No message repeats the address, which may hold a password."""
    scheme, _, rest = address.partition("://")
    if scheme not in _SCHEMES or not re.fullmatch(r"[^\s\[\]]+", rest, re.ASCII):
        raise InputError("bad-address", f"wheelmill cannot be installed from that address. {_ASK}")
    login = rest.split("/")[0].rpartition("@")[0]
    if "?" in rest or ":" in login or (login and scheme != "git+ssh"):
        raise InputError(
            "login-in-address",
            "wheelmill's address holds a login or a query, which would be committed with the "
            "noxfile. Give --wheelmill one without it.",
        )
    return address
