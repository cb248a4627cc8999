"""Bring a package's files to this machine, and lay the recipe's patches and sources over them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import EPOCH, code_digest, digest, sha256_file
from wheelmill._base.git import commit_order, git_output
from wheelmill._build.sources.archives import unpack_archive, unpack_sdist
from wheelmill._build.sources.patches import apply_patch
from wheelmill._project.address import (
    ARCHIVE_SUFFIXES,
    Address,
    GitAddress,
    Published,
    inner_path,
    parse_address,
)
from wheelmill._project.freezing import frozen
from wheelmill._project.package import Tree
from wheelmill._project.schema import PackageEntry
from wheelmill._project.snapshot import ChangedError, Snapshot, hash_files, read_source, read_whole
from wheelmill._toolchain import needs
from wheelmill._toolchain.checkouts import pinned_checkout
from wheelmill._toolchain.needs import Need
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.record import Recipe, Upstream

# These choose which wheels there are, or how they are tested, and change none.
_NOT_IN_RECIPE = {"path", "source", "python", "torch", "patches", "extra_sources", "test"}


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


def fetch(entry: PackageEntry, root: Path, toolbox: Toolbox, outputs: Sequence[Path] = ()) -> Tree:
    """Paths in `entry` start at `root`. `outputs` are folders of ours that may lie in a project."""
    if entry.path:
        tree = Tree((root / entry.path).resolve(), is_own=True)
    else:
        tree = _fetched(parse_address(str(entry.source), root), toolbox, unpack_sdist)
    if not (tree.upstream or entry.patches or entry.extra_sources):
        return tree
    patches = {name: _read_patch(root / name) for name in entry.patches}
    extras = {
        inner_path(place, "extra source"): _extra(parse_address(text, root), toolbox)
        for place, text in entry.extra_sources.items()
    }
    given = sorted(entry.model_fields_set - _NOT_IN_RECIPE)
    recipe = Recipe(
        settings=digest([(name, getattr(entry, name)) for name in given]),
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
            raise InputError(
                "bad-address",
                f"{address.url} has no folder {address.subfolder}. Correct the address.",
            )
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
    return path.read_bytes()


def _extra(address: Address, toolbox: Toolbox) -> _Extra:
    """An archive is unpacked. Any other file is taken as it is."""
    if isinstance(address, Path) and not address.name.endswith(ARCHIVE_SUFFIXES):
        if address.is_file():
            return _Extra(hash_files(address.parent, [address.name]), is_file=True)
        return _Extra(read_source(address, ()).in_order(commit_order(address)), is_file=False)
    tree = _fetched(address, toolbox, unpack_archive)
    committed = commit_order(tree.folder) if isinstance(address, GitAddress) else {}
    return _Extra(read_whole(tree.folder).in_order(committed), is_file=False)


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
    patched = replace(read_whole(top).in_order({}), subfolder=subfolder, scratch=source.scratch)
    patched = replace(patched, commit=source.commit, history=source.history)
    origin = None if tree.root else tree.folder
    return replace(tree, folder=top / subfolder, root=top, origin=origin, snapshot=patched)


def _prefix_of(tree: Tree) -> Path:
    """The project's folder, from the top of its repository."""
    if tree.root:
        return tree.folder.relative_to(tree.root)
    return Path(git_output(tree.folder, "rev-parse", "--show-prefix") or "")
