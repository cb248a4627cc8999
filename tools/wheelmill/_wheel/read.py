"""The one pass: each member is unpacked once, hashed, and handed to the reader for its kind."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._targets.wheel_variants import VARIANT_FILE
from wheelmill._wheel.facts import (
    Facts,
    File,
    Kind,
    Library,
    LooseCode,
    TritonCubin,
    TritonFolder,
    Unread,
)
from wheelmill._wheel.readers.content import CudaSource, UnpackedSize, read_content
from wheelmill._wheel.readers.distribution import (
    ENTRY_POINTS,
    find_dist_infos,
    parse_manifest,
    read_distribution,
    spelled_hash,
)
from wheelmill._wheel.readers.installation import read_installation
from wheelmill._wheel.readers.members import (
    CorruptError,
    Member,
    disk_members,
    printable,
    wheel_members,
)
from wheelmill._wheel.readers.python import PythonSources
from wheelmill._wheel.record import RECORD_FILE, BuildRecord

_DISTRIBUTION_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_FILE_NAME = re.compile(r"\.(whl|zip|gz|dll|pyd|so)(\.\d+)*$")
_DIST_INFO_FILES = ("METADATA", "WHEEL", "RECORD", ENTRY_POINTS, RECORD_FILE, VARIANT_FILE)
_MAX_DIST_INFO_FILE_SIZE = 64 << 20
_RECORD_ALGORITHMS = frozenset(
    name for name in hashlib.algorithms_guaranteed if not name.startswith(("shake", "md5", "sha1"))
)


def read_subject(text: str, ahead: bool = False) -> Facts:
    """Read whatever a user names. A path wins over the name of an installed distribution."""
    path = Path(text)
    if not path.exists() and _DISTRIBUTION_NAME.fullmatch(text) and not _FILE_NAME.search(text):
        return read_installed(text, ahead)
    if wheels := wheels_in(text):
        message = f"{text} is a folder of wheels. Name one, such as {wheels[0]}."
        raise InputError("ambiguous", message)
    return read_facts(path, ahead)


def wheels_in(text: str) -> list[str]:
    """The wheels of a folder such as dist/. An unpacked package is not one, whatever it ships."""
    folder = Path(text)
    if not folder.is_dir() or any(folder.glob("*.dist-info")) or (folder / "__init__.py").exists():
        return []
    return sorted(map(str, folder.glob("*.whl")))


def read_facts(path: Path, ahead: bool = False) -> Facts:
    """Read a wheel, a bare library, a folder, or the installation that a .dist-info lists.

    The facts are the same with `ahead`, which has them sooner for a caller that needs them all.
    """
    with _explained(str(path)):
        if path.is_dir() and path.suffix == ".dist-info":
            record = (path / "RECORD").read_bytes()
            return _read_listed(path.stem.replace("-", " "), [path.parent], record, ahead)
        if path.is_dir():
            members = disk_members(path, _walk(path))
            return _read_members(path.resolve().name, "folder", members, ahead)
        if path.exists() and not path.is_file():
            raise InputError("wrong-file", "it is not a regular file or a folder.")
        with path.open("rb") as file:
            if path.suffix == ".whl" or file.read(2) == b"PK":
                facts = _read_members(path.name, "wheel", wheel_members(file), ahead)
                return replace(facts, size=path.stat().st_size)
        members = disk_members(path.parent, [path.name])
        facts = _read_members(path.name, "library", members, ahead)
        if not facts.libraries:
            found = next((unread.reason for unread in facts.unread), "of no known kind")
            message = f"it is {found}. Name a wheel, an ELF or PE library, or a folder."
            raise InputError("wrong-file", message)
        return facts


def read_installed(name: str, ahead: bool = False) -> Facts:
    """Read a distribution that is installed in this interpreter's environment."""
    from importlib import metadata

    try:
        distribution = metadata.distribution(name)
    except (metadata.PackageNotFoundError, ValueError):
        raise InputError(
            "cannot-read",
            f"'{printable(name)}' is neither a path nor a distribution that is installed beside "
            "wheelmill. Check the name, or give the path of its wheel or folder.",
        ) from None
    with _explained(name):
        record = distribution.read_text("RECORD")
        if record is None:
            message = "its installer left no RECORD of its files. Name its folder instead."
            raise InputError("damaged-file", message)
        sites = [Path(str(distribution.locate_file(""))), *map(Path, sys.path)]
        return _read_listed(f"{name} {distribution.version}", sites, record.encode(), ahead)


def _read_listed(name: str, sites: Sequence[Path], record: bytes, ahead: bool) -> Facts:
    """The distribution lies in the first of `sites`, and its dependencies in any."""
    # Scripts and data lie outside site-packages.
    paths = (p for p in parse_manifest(record) if not Path(p).anchor and ".." not in Path(p).parts)
    facts = _read_members(name, "installed", disk_members(sites[0], paths), ahead)
    return with_installation(facts, sites)


def read_listed(name: str, root: Path, paths: Iterable[str]) -> Facts:
    """Read an installed distribution's own files."""
    with _explained(name):
        return _read_members(name, "installed", disk_members(root, paths), ahead=False)


def with_installation(facts: Facts, sites: Sequence[Path]) -> Facts:
    return replace(facts, installation=read_installation(facts.libraries, sites))


def _walk(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = (name for name in folders if name not in ("__pycache__", ".git"))
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    start = f"Cannot read {printable(name)}"
    try:
        yield
    except CorruptError as error:
        raise InputError("damaged-file", f"{start}: {error}. Download or build it again.") from None
    except InputError as error:
        raise InputError(error.code, f"{start}: {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        where = "" if error.filename == name else f" ({printable(str(error.filename))})"
        message = f"{start}: {error.strerror}{where}. Check the path."
        raise InputError("cannot-read", message) from None


def _read_members(name: str, kind: Kind, members: Sequence[Member], ahead: bool) -> Facts:
    dist_infos = find_dist_infos(member.path for member in members)
    distribution, texts = None, {}
    # These come first, as RECORD says which hash each other member needs.
    if kind == "wheel" or len(dist_infos) == 1:
        wanted = {f"{folder}/{file}" for folder in dist_infos[:1] for file in _DIST_INFO_FILES}
        texts = {member.path: _read_whole(member) for member in members if member.path in wanted}
        by_name = {path.partition("/")[2]: text for path, text in texts.items()}
        distribution = read_distribution(name if kind == "wheel" else None, dist_infos, by_name)
    listed = (distribution and distribution.manifest) or {}

    files, contents, unpacked = {}, [], UnpackedSize(members)
    with ThreadPoolExecutor(max_workers=1) as helper, closing(PythonSources(ahead)) as python:
        # Python goes first, so that it is parsed while the libraries are unpacked.
        for member in sorted(members, key=lambda member: not member.path.endswith(".py")):
            if not member.path.endswith(".py"):
                python.hand_over_rest()
            algorithm = listed.get(member.path, ("", ""))[0].partition("=")[0]
            digest = hashlib.new(algorithm if algorithm in _RECORD_ALGORITHMS else "sha256")
            with _blamed_on(member):
                chunks = iter([texts[member.path]]) if member.path in texts else member.chunks()
                chunks = chain([next(chunks, b"")], _prefetched(chunks, helper))
                chunks = _hashed(chunks, digest.update)
                contents.append(read_content(member, chunks, python, unpacked))
            file_hash = spelled_hash(digest.name, digest.digest())
            files[member.path] = File(member.size, file_hash, member.is_executable)
        libraries = tuple(content for content in contents if isinstance(content, Library))
        python.finish(libraries, distribution)
    record = next((text for path, text in texts.items() if path.endswith(RECORD_FILE)), None)
    loose = {content.path: content for content in contents if isinstance(content, LooseCode)}
    triton = tuple(_with_code(c, loose) for c in contents if isinstance(c, TritonFolder))
    tritons = {cubin.path for folder in triton for cubin in folder.cubins}
    return Facts(
        name=printable(name),
        kind=kind,
        size=sum(member.size for member in members),
        files={member.path: files[member.path] for member in members},
        libraries=libraries,
        loose_code=tuple(file for file in loose.values() if file.path not in tritons),
        triton=triton,
        python_files=tuple(python.files),
        follow_imports=lambda: python.traces,
        unparsed=lambda: python.unparsed,
        mentions=cache(python.mentions),
        certain_imports=python.certain_imports,
        cuda_includes={c.path: c.includes for c in contents if isinstance(c, CudaSource)},
        unread=tuple(content for content in contents if isinstance(content, Unread)),
        distribution=distribution,
        record=None if record is None else BuildRecord.from_json(record),
    )


def _with_code(folder: TritonFolder, loose: Mapping[str, LooseCode]) -> TritonFolder:
    def completed(cubin: TritonCubin) -> TritonCubin:
        fatbins = loose[cubin.path].fatbins if cubin.path in loose else ()
        return replace(cubin, code=next((i for fatbin in fatbins for i in fatbin.images), None))

    return replace(folder, cubins=tuple(map(completed, folder.cubins)))


@contextmanager
def _blamed_on(member: Member) -> Iterator[None]:
    try:
        yield
    except CorruptError as error:
        raise CorruptError(f"{member.path} is corrupt: {error}") from None


def _read_whole(member: Member) -> bytes:
    if member.size > _MAX_DIST_INFO_FILE_SIZE:
        raise CorruptError(f"{member.path} is past the limit of 64 MiB")
    with _blamed_on(member):
        return b"".join(member.chunks())


def _hashed(chunks: Iterator[bytes], update: Callable[[bytes], None]) -> Iterator[bytes]:
    for chunk in chunks:
        update(chunk)
        yield chunk


def _prefetched(chunks: Iterator[bytes], helper: ThreadPoolExecutor) -> Iterator[bytes]:
    """In a large member, the helper unpacks the next chunk while this one is read."""
    chunk = next(chunks, b"")
    while chunk:
        following = helper.submit(next, chunks, b"")
        yield chunk
        chunk = following.result()
