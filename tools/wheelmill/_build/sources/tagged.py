"""The user's own repository as it was at a tag, beside the checkout and without touching it."""

from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.errors import InputError, suggest
from wheelmill._base.files import digest
from wheelmill._base.git import check_git_answers, git_output, submodules_of
from wheelmill._toolchain.checkouts import run_git

# With these, a clone gets what it lacks, and its submodules, from where the checkout would.
_REMOTE = ("remote.origin.url", "remote.origin.promisor", "remote.origin.partialclonefilter")


def at_tag(place: Path, root: Path, tag: str, cache: Cache) -> Path:
    """Where `place` lies in a checkout of that tag of the repository around `root`."""
    check_git_answers(root)
    if not (found := git_output(root, "rev-parse", "--show-toplevel")):
        raise InputError("git-unusable", f"--ref names a tag, and {root} is in no git repository.")
    top = Path(found).resolve()
    if not place.is_relative_to(top):
        message = f"{place} lies outside {top}, so the tag {tag} does not hold it. Drop --ref."
        raise InputError("conflict", message)
    tags = (git_output(top, "tag", "--sort=-creatordate") or "").splitlines()
    commit = tag in tags and git_output(top, "rev-parse", "-q", "--verify", f"refs/tags/{tag}^0")
    if not commit:
        hint = f"{suggest(tag, tags[:200])} Or run" if tags else "Run"
        message = f"This clone has no tag '{tag}'. {hint} `git fetch --tags`."
        raise InputError("unknown-name", message)

    def fill(entry: Path) -> None:
        with cache.reporter.step(f"Check out {tag}"):
            _clone(top, commit, entry / top.name)

    # A version may come from any tag, and from how deep the clone is.
    history = git_output(top, "show-ref", "--tags"), git_output(top, "rev-list", "--count", commit)
    entry = cache.entry("sdists", f"tagged-{digest(top, commit, history)}", fill)
    return entry / top.name / place.relative_to(top)


def _clone(repository: Path, commit: str, to: Path) -> None:
    what = f"Checking out {commit[:10]} of {repository}"
    run_git("clone", "--no-checkout", "--", repository, to, what=what)
    for key in _REMOTE:
        if value := git_output(repository, "config", key):
            run_git("-C", to, "config", key, value, what=what)
    run_git("-C", to, "checkout", "--detach", commit, what=what)
    for name, path in submodules_of(to).items():
        inside = path.relative_to(to).as_posix()
        if not (wanted := git_output(to, "rev-parse", "-q", "--verify", f"HEAD:{inside}")):
            continue  # .gitmodules still lists one that was removed
        own = (
            repository / (git_output(repository, "rev-parse", "--git-path", "modules") or "") / name
        )
        # The checkout's own copy needs no network, and no login.
        if own.is_dir() and git_output(own, "cat-file", "-t", wanted) == "commit":
            _clone(own, wanted, path)
        else:
            run_git(
                "-C", to, "submodule", "update", "--init", "--recursive", "--", inside, what=what
            )
