"""The noxfile and the workflow, and what to say of files that were there already."""

import json
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from wheelmill._base.git import git_output

NOXFILE, WORKFLOW = "noxfile.py", ".github/workflows/wheels.yml"
_IGNORED = ("/dist/", "/.nox/", "/.env", "__pycache__/")
_PUSH_FILTERS = re.compile(r"(?<=^  push:\n)(?:    .*\n)+", re.MULTILINE)
_NOXFILE_TEXT = '''\
# /// script
# requires-python = ">=3.11"
# dependencies = ["nox>=2025.10", {requirement}]
# ///
"""`nox -l` lists the sessions, which come from matrix.yaml."""

from wheelmill.sessions import add_sessions

add_sessions("matrix.yaml")
'''
_ZIZMOR_TEXT = f"""\
rules:
  unpinned-uses:
    # It uses GitHub's own actions only, by their version tags.
    ignore: [{Path(WORKFLOW).name}]
"""


def render_noxfile(origin: str) -> str:
    """nox installs what its header lists, so the workflow needs to know nothing of wheelmill."""
    return _NOXFILE_TEXT.format(requirement=json.dumps(f"wheelmill @ {origin}"))


def render_repository_files(root: Path) -> dict[str, str]:
    return {
        WORKFLOW: _render_workflow(_default_branch(root)),
        ".github/zizmor.yml": _ZIZMOR_TEXT,
        ".gitignore": "".join(f"{pattern}\n" for pattern in _IGNORED),
    }


def _render_workflow(branch: str) -> str:
    """build.yml here is a link to wheelmill's own workflow. Only the push filters differ."""
    text = files(__package__).joinpath("build.yml").read_text(encoding="utf-8")
    pattern = re.sub(r"[+!]", r"\\\g<0>", branch)
    filters = f'    branches: [{json.dumps(pattern, ensure_ascii=False)}]\n    tags: ["**"]\n'
    return _PUSH_FILTERS.sub(lambda _: filters, text)


def _default_branch(root: Path) -> str:
    if head := git_output(root, "symbolic-ref", "--short", "refs/remotes/origin/HEAD"):
        return head.removeprefix("origin/")
    local = (git_output(root, "branch", "--format=%(refname:short)") or "").splitlines()
    current = git_output(root, "branch", "--show-current")
    return next((name for name in ("main", "master") if name in local), current or "main")


def remaining_work(root: Path) -> Iterator[str]:
    """What the user still has to add to files that were kept."""
    if b"add_sessions" not in (root / NOXFILE).read_bytes():
        yield (
            f"{NOXFILE} has none of wheelmill's sessions, which the workflow runs. Move it away, "
            "run `wheelmill init` again, and copy your own sessions into the new one."
        )
    if git_output(root, "rev-parse", "--git-dir"):
        paths = (pattern.lstrip("/") for pattern in _IGNORED)
        if missing := [path for path in paths if not git_output(root, "check-ignore", path)]:
            yield f"Add {', '.join(missing)} to .gitignore, or builds count as uncommitted changes."
