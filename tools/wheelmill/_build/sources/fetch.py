"""Bring a package's files to this machine, and lay the recipe's patches and sources over them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import InputError
from wheelmill._base.files import EPOCH, code_digest, digest, sha256_file
from wheelmill._base.git import commit_order, conversions_in, git_output
from wheelmill._base.process import capture
from wheelmill._build.sources.archives import unpack_archive, unpack_sdist
from wheelmill._build.sources.tagged import at_tag
from wheelmill._project.address import (
    ARCHIVE_SUFFIXES,
    Address,
    GitAddress,
    Published,
    inner_path,
    parse_address,
)
from wheelmill._project.schema import PackageEntry
from wheelmill._project.snapshot import (
    ChangedError,
    Snapshot,
    Tree,
    frozen,
    hash_files,
    read_source,
    read_whole,
)
from wheelmill._toolchain import needs
from wheelmill._toolchain.checkouts import pinned_checkout
from wheelmill._toolchain.needs import Need
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.record import Recipe, Upstream

_NO_FILE = "/dev/null"
_HEADER = r"--- [^\n]*\n\+\+\+ [^\n]*\n@@ "
_FILE = re.compile(
    r"(?m)^--- (?P<old>[^\t\n]+)[^\n]*\n\+\+\+ (?P<new>[^\t\n]+)[^\n]*\n"
    rf"(?P<hunks>@@ [^\n]*\n(?:(?!{_HEADER})(?:[-+ @\\][^\n]*)?\n)*)"
)
_GIT_NAMES = re.compile(r'(?m)^diff --git "?([^\n]+?)"? "?(\w/[^\n]+?)"?$')


@dataclass(frozen=True)
class _Extra:
    source: Snapshot
    is_file: bool

    @property
    def sha256(self) -> str:
        return next(iter(self.source.contents.values()))[1] if self.is_file else self.source.sha256

    def copy_to(self, place: Path, scratch: Path, oldest: int) -> None:
        if not self.is_file:
            self.source.copy_to(place, oldest)
            return
        self.source.copy_to(scratch, oldest)
        place.parent.mkdir(parents=True, exist_ok=True)
        (scratch / self.source.files[0]).replace(place)


def fetch(
    entry: PackageEntry,
    root: Path,
    toolbox: Toolbox,
    outputs: Sequence[Path] = (),
    ref: str | None = None,
) -> Tree:
    """Paths in `entry` start at `root`. `outputs` are folders of ours that may lie in a project."""
    if entry.path:
        folder = (root / entry.path).resolve()
        tree = Tree(at_tag(folder, root, ref, toolbox.cache) if ref else folder, is_own=True)
        if ref and not tree.folder.is_dir():
            message = f"The tag {ref} has no folder {entry.path}. Use a --matrix that fits the tag."
            raise InputError("not-a-project", message)
    else:
        tree = _fetched(parse_address(str(entry.source), root), toolbox, unpack_sdist)
    if not (tree.upstream or entry.patches or entry.extra_sources):
        return tree
    patches = {name: _read_patch(root / name) for name in entry.patches}
    extras = {
        inner_path(place, "extra source"): _extra(parse_address(text, root), toolbox)
        for place, text in entry.extra_sources.items()
    }
    recipe = Recipe(
        settings=entry.settings_hash(),
        patches={Path(name).as_posix(): sha256(text).hexdigest() for name, text in patches.items()},
        extra_sources={place: extra.sha256 for place, extra in extras.items()},
    )
    tree = replace(tree, recipe=recipe)
    return _altered(tree, patches, extras, toolbox, outputs) if patches or extras else tree


def source_needs(entry: PackageEntry, root: Path) -> list[Need]:
    texts = filter(None, (entry.source, *entry.extra_sources.values()))
    addresses = (parse_address(text, root) for text in texts)
    return [needs.source(address) for address in addresses if not isinstance(address, Path)]


def _fetched(address: Address, toolbox: Toolbox, unpack: Callable[[Path, Path], None]) -> Tree:
    if isinstance(address, GitAddress):
        need = needs.source(address)
        (pin,) = toolbox.pins.of(need)
        top = pinned_checkout(need, pin, toolbox.cache)
        if not (top / address.subfolder).is_dir():
            message = f"{address.url} has no folder {address.subfolder}. Correct the address."
            raise InputError("bad-address", message)
        return Tree(top / address.subfolder, top, Upstream(str(address), pin.sha256, pin.version))
    if isinstance(address, Published):
        archive, name = toolbox.published_sdist(needs.source(address)), str(address)
    elif address.is_dir():
        return Tree(address)
    else:
        archive, name = address, address.name
    checksum = sha256_file(archive)

    def fill(folder: Path) -> None:
        with toolbox.reporter.step(f"Unpack {name}"):
            unpack(archive, folder / "src")
        if sha256_file(archive) != checksum:
            raise ChangedError(f"{archive} changed while it was read. Run again.")

    key = digest(checksum, code_digest())
    folder = toolbox.cache.entry("sdists", f"{unpack.__name__}-{key}", fill) / "src"
    return Tree(folder, folder, Upstream(name, checksum))


def _read_patch(path: Path) -> bytes:
    if not path.is_file():
        raise InputError("cannot-read", f"The patch {path} does not exist. Correct its path.")
    return conversions_in(path.parent).read(path)


def _extra(address: Address, toolbox: Toolbox) -> _Extra:
    """An archive is unpacked. Any other file is taken as it is."""
    if isinstance(address, Path) and not address.name.endswith(ARCHIVE_SUFFIXES):
        if address.is_file():
            converted = conversions_in(address.parent)
            return _Extra(hash_files(address.parent, [address.name], converted), is_file=True)
        return _Extra(read_source(address, ()).in_order(commit_order(address)), is_file=False)
    tree = _fetched(address, toolbox, unpack_archive)
    if not isinstance(address, GitAddress):
        return _Extra(read_whole(tree.folder).in_order({}), is_file=False)
    source = read_whole(tree.folder, is_checkout=True)
    return _Extra(source.in_order(commit_order(tree.folder)), is_file=False)


def _altered(
    tree: Tree,
    patches: Mapping[str, bytes],
    extras: Mapping[str, _Extra],
    toolbox: Toolbox,
    outputs: Sequence[Path],
) -> Tree:
    prefix, supplied = _prefix_of(tree), [tree.folder / place for place in extras]
    source = frozen(tree, toolbox.cache, outputs, supplied).snapshot
    assert source and tree.recipe
    subfolder, scratch = source.subfolder, toolbox.cache.scratch()

    def fill(entry: Path) -> None:
        top = entry / source.folder.name
        source.copy_to(top)
        # Each step's files are newer than all before them.
        time = EPOCH + len(source.files)
        for place, extra in extras.items():
            extra.copy_to(top / subfolder / place, scratch.folder / "extras", time)
            time += len(extra.source.files)
        for name, text in patches.items():
            apply_patch(Path(name).name, text, top / subfolder, top, prefix)
            time += 1
            for path in top.rglob("*"):
                if not path.is_symlink() and path.is_file() and path.stat().st_mtime > time:
                    os.utime(path, (time, time))

    laid_over = (tree.recipe.patches, {place: each.source.digest for place, each in extras.items()})
    name = source.folder.name
    key = digest(name, source.digest, prefix, laid_over, code_digest())
    top = toolbox.cache.entry("sdists", f"patched-{key}", fill) / source.folder.name
    patched = read_whole(top, with_git=True).in_order({})
    patched = replace(patched, subfolder=subfolder, scratch=source.scratch)
    patched = replace(patched, commit=source.commit, history=source.history)
    origin = None if tree.root else tree.folder
    return replace(tree, folder=top / subfolder, root=top, origin=origin, snapshot=patched)


def _prefix_of(tree: Tree) -> Path:
    """The project's folder, from the top of its repository."""
    if tree.root:
        return tree.folder.relative_to(tree.root)
    return Path(git_output(tree.folder, "rev-parse", "--show-prefix") or "")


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
