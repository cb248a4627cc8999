"""Apply a patch just where it belongs, and in the line ends of the files that it changes."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import InputError
from wheelmill._base.process import capture

_NO_FILE = "/dev/null"
_HEADER = r"--- [^\n]*\n\+\+\+ [^\n]*\n@@ "
_FILE = re.compile(
    r"(?m)^--- (?P<old>[^\t\n]+)[^\n]*\n\+\+\+ (?P<new>[^\t\n]+)[^\n]*\n"
    rf"(?P<hunks>@@ [^\n]*\n(?:(?!{_HEADER})(?:[-+ @\\][^\n]*)?\n)*)"
)
_GIT_NAMES = re.compile(r'(?m)^diff --git "?([^\n]+?)"? "?(\w/[^\n]+?)"?$')


@dataclass(frozen=True)
class _Reading:
    """Where a patch's paths start, once their first `depth` parts are dropped."""

    folder: Path
    depth: int

    def file_of(self, section: re.Match[str]) -> Path:
        return self.folder.joinpath(*_name_in(section).split("/")[self.depth :])


def apply_patch(name: str, content: bytes, project: Path, top: Path, prefix: Path) -> None:
    """Its paths may start at the project or at its repository, with or without a/ and b/.

    `top` holds the copy of `project`, and `prefix` is the project's folder in its repository.
    """
    text = content.decode("latin-1")  # which keeps every byte
    if re.search(r"(?m)^(\+\+\+|diff --git) [^\n]*\r$", text):  # the patch itself was converted
        text = text.replace("\r\n", "\n")
    readings = list(_readings(text, project, top, prefix))
    complaints = {reading: _git_apply(text, reading, "--check") for reading in readings}
    fitting = [reading for reading in readings if not complaints[reading]]
    # A patch that only adds files fits anywhere. It belongs where their folders are.
    best = min(fitting or readings, key=lambda reading: _missing_parts(text, reading))
    if complaint := complaints[best] or _git_apply(text, best):
        raise InputError(
            "patch-failed",
            f"Applying {name} failed:\n{complaint}\n"
            "Make the patch with `git diff`, against this very version.",
        )


def _readings(text: str, project: Path, top: Path, prefix: Path) -> Iterator[_Reading]:
    """The likeliest first."""
    sections, depth = list(_FILE.finditer(text)), int(_has_prefixes(text))
    paths = [Path(*_name_in(section).split("/")[depth:]) for section in sections]
    if prefix.parts and paths and all(path.is_relative_to(prefix) for path in paths):
        yield _Reading(project, depth + len(prefix.parts))
    yield _Reading(project, depth)
    if top != project:
        yield _Reading(top, depth)
    # As in `diff -u demo-1.0/a.c.orig demo-1.0/a.c`. Only a file that is there can prove that.
    if not depth and not all(section["hunks"].startswith("@@ -0,0 ") for section in sections):
        yield _Reading(project, 1)


def _has_prefixes(text: str) -> bool:
    """Whether a file's two names start with different folders, such as a/ and b/."""
    pairs = _GIT_NAMES.findall(text)
    pairs += [(_unquoted(each["old"]), _unquoted(each["new"])) for each in _FILE.finditer(text)]
    for old, new in pairs:
        (old_top, _, old_rest), (new_top, _, new_rest) = old.partition("/"), new.partition("/")
        is_one_file = old_rest == new_rest and "\nrename from " + old not in text
        if (old_top, new_top) == ("a", "b") or (old_rest and is_one_file and old_top != new_top):
            return True
    # A lone name has nothing to be compared with, unless git wrote both above it.
    lone = {(old[:2], new[:2]) for old, new in pairs if _NO_FILE in (old, new)}
    return "diff --git " not in text and bool(lone & {("a/", "/d"), ("/d", "b/")})


def _name_in(section: re.Match[str]) -> str:
    return _unquoted(section["old" if section["new"] == _NO_FILE else "new"])


def _unquoted(name: str) -> str:
    if name.startswith('"'):
        name = name.strip('"').encode("latin-1").decode("unicode_escape", "replace")
    return os.fsdecode(name.encode("latin-1", "replace"))


def _missing_parts(text: str, reading: _Reading) -> int:
    files = map(reading.file_of, _FILE.finditer(text))
    return sum(not path.exists() for file in files for path in (file, *file.parents))


def _in_line_ends_of(file: Path, section: re.Match[str]) -> str:
    """A section that already has the file's line ends is left alone, since it may change them."""
    content, hunks = file.read_bytes() if file.is_file() else b"", section["hunks"]
    expects_crlf = re.search(r"(?m)^[- ][^\n]*\r$", hunks)
    if b"\n" in content and b"\r\n" not in content and expects_crlf:
        hunks = hunks.replace("\r\n", "\n")
    elif content.count(b"\r\n") == content.count(b"\n") > 0 and not expects_crlf:
        # A line that is followed by "\ No newline" has no end to change.
        hunks = re.sub(r"(?m)^([-+ ][^\n]*?)\r?\n(?!\\)", "\\1\r\n", hunks)
    return section[0].removesuffix(section["hunks"]) + hunks


def _git_apply(text: str, reading: _Reading, *options: str) -> str:
    """What went wrong, if anything did."""
    text = _FILE.sub(lambda section: _in_line_ends_of(reading.file_of(section), section), text)
    # With no repository and no settings in sight, git applies every part as it is written.
    env = inherited_env(without="GIT_.*") | {"GIT_CONFIG_NOSYSTEM": "1"}
    env |= dict.fromkeys(("GIT_DIR", "GIT_CONFIG_GLOBAL"), os.devnull)
    command = ["git", "-C", str(reading.folder), "apply", f"-p{reading.depth}", *options]
    result = capture([*command, "--whitespace=nowarn"], env=env, given=text.encode("latin-1"))
    return (os.fsdecode(result.stderr).strip() or "git apply failed") if result.returncode else ""
