"""The noxfile and the workflows, and where the machines that run them get this wheelmill."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from wheelmill._base.errors import InputError
from wheelmill._base.files import atomic_path
from wheelmill._base.git import git_output, read_commit
from wheelmill._project.release_section import PAGES, PYPI_NAMES, ReleaseSection

NOXFILE, WORKFLOW = "noxfile.py", ".github/workflows/wheels.yml"
# Many a project has a release.yml of its own.
RELEASE_WORKFLOW = ".github/workflows/release-wheels.yml"
_IGNORED = ("/dist/", "/.nox/", "/.env", "__pycache__/")
_PUSH_FILTERS = re.compile(r"(?<=^  push:\n)(?:    .*\n)+", re.MULTILINE)
_BY_HAND = "  workflow_dispatch:\n"
_NOXFILE_TEXT = '''\
# /// script
# requires-python = ">=3.11"
# dependencies = ["nox>=2025.10", {requirement}]
# ///
"""`nox -l` lists the sessions, which come from matrix.yaml."""

from wheelmill.sessions import add_sessions

add_sessions("matrix.yaml")
'''
_ZIZMOR_TEXT = """\
rules:
  unpinned-uses:
    # They use GitHub's own actions only, by their version tags.
    ignore: [{names}]
"""
_SCHEMES = ("https", "file", "git+https", "git+ssh", "git+file")
_ASK = "Give --wheelmill the git+https:// address of its repository, or a wheel's address or path."


def render_noxfile(origin: str) -> str:
    """nox installs what its header lists, so the workflows need to know nothing of wheelmill."""
    return _NOXFILE_TEXT.format(requirement=json.dumps(f"wheelmill @ {origin}"))


def workflow_paths(root: Path) -> tuple[str, str]:
    """Of the build and of the release. Where the project's own has that name, ours gets another."""

    def free(usual: str, session: bytes) -> str:
        is_taken = (root / usual).exists() and session not in (root / usual).read_bytes()
        return usual.replace("workflows/", "workflows/wheelmill-") if is_taken else usual

    return free(WORKFLOW, b"test-wheels"), free(RELEASE_WORKFLOW, b"publish-wheels")


def render_repository_files(root: Path, release: ReleaseSection) -> dict[str, str]:
    # With no prefix, `*` would also match a tag such as `latest`.
    tags = release.tag.format(version="[0-9]*" if release.tag.startswith("{") else "*")
    branch = re.sub(r"[+!]", r"\\\g<0>", _default_branch(root))
    site = _site_folder(root, release)
    ignored = (*_IGNORED, _pattern_for(site)) if site else _IGNORED
    build, publish = workflow_paths(root)
    names = {"build.yml": Path(build).name, "release.yml": Path(publish).name}
    other_tags = ["**", f"!{tags}", "!nightly*"]
    return {
        build: _like_ours("workflows/build.yml", names, branches=[branch], tags=other_tags),
        publish: _scheduled(_like_ours("workflows/release.yml", names, tags=[tags]), release),
        ".github/actionlint.yaml": _like_ours("actionlint.yaml", names),
        ".github/zizmor.yml": _ZIZMOR_TEXT.format(names=", ".join(names.values())),
        ".gitignore": "".join(f"{pattern}\n" for pattern in ignored),
    }


def _like_ours(name: str, names: Mapping[str, str], **push_filters: list[str]) -> str:
    """One of wheelmill's own, which its wheel holds. Only names and push filters differ."""
    packed, in_checkout = Path(__file__).with_name("github"), Path(__file__).parents[3] / ".github"
    text = ((packed if packed.is_dir() else in_checkout) / name).read_text(encoding="utf-8")
    for ours, theirs in names.items():
        text = text.replace(ours, theirs)
    filters = "".join(
        f"    {key}: {json.dumps(patterns, ensure_ascii=False)}\n"
        for key, patterns in push_filters.items()
    )
    return _PUSH_FILTERS.sub(lambda _: filters, text)


def _scheduled(workflow: str, release: ReleaseSection) -> str:
    if not (cron := release.nightly.schedule):
        return workflow
    schedule = f"  schedule:\n    - cron: {json.dumps(cron)}  # a nightly\n"
    return workflow.replace(_BY_HAND, schedule + _BY_HAND, 1)


def _site_folder(root: Path, release: ReleaseSection) -> str | None:
    """Where the index is written, unless that is outside the project or git tracks it."""
    folder = (root / (release.index.folder if release.index else "site")).resolve()
    if root not in folder.parents or git_output(root, "ls-files", "--", str(folder)):
        return None
    return folder.relative_to(root).as_posix()


def _pattern_for(folder: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", f"/{folder}/")


def _default_branch(root: Path) -> str:
    if head := git_output(root, "symbolic-ref", "--short", "refs/remotes/origin/HEAD"):
        return head.removeprefix("origin/")
    local = (git_output(root, "branch", "--format=%(refname:short)") or "").splitlines()
    current = git_output(root, "branch", "--show-current")
    return next((name for name in ("main", "master") if name in local), current or "main")


def remaining_work(root: Path, release: ReleaseSection) -> Iterator[str]:
    """What the user still has to add to files that were kept."""
    again = "Move it away, run `wheelmill init` again, and copy your own"
    if b"add_sessions" not in (root / NOXFILE).read_bytes():
        yield (
            f"{NOXFILE} has none of wheelmill's sessions, which the workflows run. "
            f"{again} sessions into the new one."
        )
    build, publish = workflow_paths(root)
    if b"inputs.release" not in (root / build).read_bytes():
        yield f"{build} lacks the inputs that a release gives it. {again} jobs into the new one."
    elif b"--time-limit" not in (root / build).read_bytes():
        yield f"{build} ignores `shards` and `ci` in the matrix. {again} jobs into the new one."
    elif b"macos-arm64" not in (root / build).read_bytes():
        yield f"{build} has no runners for macOS wheels. {again} jobs into the new one."
    cron = release.nightly.schedule
    if cron and cron.encode() not in (root / publish).read_bytes():
        line = f'`schedule: [{{cron: "{cron}"}}]`'
        yield f"For nightlies, add {line} under `on` in {publish}."
    if not (release.repository or release.github or release.index):
        yield (
            f"The matrix names no place to release to, so {publish} would fail. Add "
            "`release: {repository: pypi, github: public, index: {url: pages, files: github}}`."
        )
    if git_output(root, "rev-parse", "--git-dir"):
        paths = (pattern.lstrip("/") for pattern in _IGNORED)
        if missing := [path for path in paths if not git_output(root, "check-ignore", path)]:
            yield f"Add {', '.join(missing)} to .gitignore, or builds count as uncommitted changes."


def ignore_site(root: Path, release: ReleaseSection) -> str | None:
    """Where a kept .gitignore would let the site into the sdist. Says what was done."""
    site = _site_folder(root, release)
    excludes = git_output(root, "rev-parse", "--git-path", "info/exclude")
    if not (site and excludes) or git_output(root, "check-ignore", f"{site}/"):
        return None
    inside = git_output(root, "rev-parse", "--show-prefix") or ""
    old = (root / excludes).read_bytes() if (root / excludes).exists() else b""
    with atomic_path(root / excludes) as partial:
        partial.write_bytes(old + os.fsencode(f"\n{_pattern_for(inside + site)}\n"))
    return (
        f"Add {_pattern_for(site)} to .gitignore, or the index's wheels enter the sdist. "
        f"In this clone, {excludes} now ignores it."
    )


def setup_steps(root: Path, release: ReleaseSection) -> Iterator[str]:
    """What the release workflow needs of GitHub and PyPI, once."""
    repository, index = release.repository, release.index
    workflow = Path(workflow_paths(root)[1]).name
    if repository and repository.url in PYPI_NAMES:
        yield (
            f"On {'PyPI' if repository.url == 'pypi' else 'TestPyPI'}, under Publishing, add a "
            f"trusted publisher: this repository, the workflow {workflow} and "
            f"the environment release.{' Add one for nightly too.' * repository.nightly}"
        )
    elif repository:
        yield "On GitHub, add the repository's login as secrets: TWINE_USERNAME, TWINE_PASSWORD."
    if index and index.url == PAGES and index.under:
        yield (
            "If GitHub Actions deploys your docs, add .github/build-site.sh, which writes them "
            f"into the folder that it is given. Have whatever deploys them keep {index.under}/."
        )
    elif index and index.url == PAGES and not index.take_over:
        yield (
            "On GitHub, under Settings, Pages, choose GitHub Actions as the source. "
            "The index becomes the repository's whole Pages site."
        )
    if index and index.files == "github":
        yield "Keep the repository public, since the index links to the files of its releases."


def given_origin(text: str) -> str:
    """Never a bare name, which on an index may be a stranger's."""
    if "://" in text:
        return _checked(text)
    path = Path(text).expanduser()
    is_its_file = path.is_file() and "wheelmill" in path.name
    if not is_its_file and not (path / "pyproject.toml").is_file():
        message = f"'{text}' is neither an address nor wheelmill's folder or file. {_ASK}"
        raise InputError("unknown-origin", message)
    return path.resolve().as_uri()


def installed_origin() -> str:
    return origin_from(distribution("wheelmill").read_text("direct_url.json"))


def origin_from(record: str | None) -> str:
    """`record` is the installer's direct_url.json, which an install by name does not have."""
    if not record:
        message = f"Nothing records where this wheelmill came from. {_ASK}"
        raise InputError("unknown-origin", message)
    fields = json.loads(record)
    url: str = fields["url"]
    if vcs := fields.get("vcs_info"):
        return _checked(f"{vcs['vcs']}+{url}@{vcs['commit_id']}")
    if not is_local(url):
        sha256 = fields.get("archive_info", {}).get("hashes", {}).get("sha256")
        return _checked(f"{url}#sha256={sha256}" if sha256 else url)
    path = Path(url2pathname(urlsplit(url).path))
    if not path.exists():
        message = f"This wheelmill came from {path}, which is gone. {_ASK}"
        raise InputError("unknown-origin", message)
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
