"""Check a git repository out at one commit, with its submodules."""

import tempfile
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import InputError
from wheelmill._base.files import digest
from wheelmill._base.git import git_output
from wheelmill._base.process import run
from wheelmill._project.snapshot import read_source
from wheelmill._toolchain.lockfile import Pin, check_hash
from wheelmill._toolchain.needs import Need

# The same commit must give the same bytes on every system.
_GIT = ("git", "-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", "advice.detachedHead=false")


def solve(need: Need, cache: Cache) -> Pin:
    """The commit that the revision names now, and the hash of its files."""
    url, revision = need.specs
    with tempfile.TemporaryDirectory() as folder:
        run_git("clone", "--bare", "--filter=tree:0", "--", url, folder, what=f"Reading {url}")
        commit = git_output(Path(folder), "rev-parse", "--verify", "-q", f"{revision}^{{commit}}")
    if not commit:
        message = f"{url} has no branch, tag or commit '{revision}'. Correct the address."
        raise InputError("bad-address", message)
    return Pin("commit", commit, read_source(_checkout(need, commit, cache), ()).sha256)


def pinned_checkout(need: Need, pin: Pin, cache: Cache) -> Path:
    folder = _checkout(need, pin.version, cache)
    check_hash(f"{need.specs[0]} at {pin.version}", read_source(folder, ()).sha256, pin.sha256)
    return folder


def _checkout(need: Need, commit: str, cache: Cache) -> Path:
    """A clone from before the commit was tagged would give another version."""
    url, revision = need.specs
    name = url.rpartition("/")[2].removesuffix(".git") or "src"

    def fill(entry: Path) -> None:
        folder, what = entry / name, f"Checking out {url}"
        with cache.reporter.step(f"Check out {url} at {commit[:10]}"):
            run_git("clone", "--no-checkout", "--", url, folder, what=what)
            run_git("-C", folder, "checkout", "--detach", commit, what=what)
            run_git("-C", folder, "submodule", "update", "--init", "--recursive", what=what)

    return cache.entry("sdists", f"checkout-{digest(url, revision, commit)}", fill) / name


def run_git(*arguments: str | Path, what: str) -> None:
    env = inherited_env(without="GIT_(DIR|WORK_TREE|INDEX_FILE)") | {"GIT_TERMINAL_PROMPT": "0"}
    run([*_GIT, *arguments], what=what, env=env)
