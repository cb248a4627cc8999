"""A torch to build with: one tree for all Pythons, with NVIDIA's headers but not its libraries.

Each Python sees it through a folder of links, which also holds the few files in which that
Python's wheel differs, and torch's small dependencies.
"""

import re
import zipfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wheelmill._base.addresses import is_address
from wheelmill._base.errors import StepError
from wheelmill._base.files import digest, sha256_file
from wheelmill._base.process import run
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import uv
from wheelmill._toolchain.indexes import Index
from wheelmill._toolchain.nvidia_stubs import write_placeholder, write_stubs
from wheelmill._toolchain.torch_index import TorchBuild
from wheelmill._toolchain.workshop import Toolchain, Workshop
from wheelmill._wheel.readers.distribution import parse_manifest

if TYPE_CHECKING:
    from wheelmill._base.remote_zip import Choice

TRITON = r"(?:pytorch[-_])?triton\b"
_PLACEHOLDERS_FILE = "placeholders.txt"
_BINARY = re.compile(r"\.(so(\.[\d.]+)?|a|bc|ltoir|cubin|fatbin)$|/bin/.*[^/]$")
# Importing torch calls these, and they are small.
_KEPT_BINARY = re.compile(r"/lib(cudart|cupti)\.so")
_PYTHON_FREE_LIBRARY = re.compile(r"torch/lib/(?!.*python)[^/]+\.so")
_DOWNLOADS_AT_ONCE = 4
_Package = dict[str, Any]  # as a pylock.toml has it


def slim_torch(workshop: Workshop, torch: TorchBuild, python: str, toolchain: Toolchain) -> Path:
    """A site-packages folder. A StepError says why this torch cannot be had in that form."""
    platform, interpreter = Platform.host(), workshop.python(python)
    if torch.index.login:
        raise StepError("its index needs a login")

    def fill_tree(folder: Path) -> None:
        with workshop.reporter.step(f"Install torch {torch.version} without NVIDIA's libraries"):
            torch.install_alone(python, platform, folder, workshop.cache.new_log(folder.name))
            packages = filter(_is_nvidias, _dependencies(folder, python, workshop))
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                left_out = pool.map(lambda each: _fetch_headers(each, folder, workshop), packages)
                names = sorted(name for names in left_out for name in names)
            (folder / _PLACEHOLDERS_FILE).write_text("\n".join(names), encoding="utf-8")
            write_stubs(folder.glob("torch/lib/*.so*"), map(folder.joinpath, names), toolchain)

    def fill_view(folder: Path) -> None:
        with workshop.reporter.step(f"Fit torch {torch.version} to Python {python}"):
            (package,) = torch.index.find(torch.requirement, python, platform)
            _fetch_differences(package, tree, folder, workshop)
            small = [p for p in _dependencies(folder, python, workshop) if not _is_nvidias(p)]
            wanted = [f"{package['name']}=={package['version']}" for package in small]
            log = workshop.cache.new_log(folder.name)
            Index(find_python=workshop.python).install_alone(wanted, python, platform, folder, log)
            _link_the_rest(tree, folder)
            code = f"import sys; sys.path.append({str(folder)!r}); import torch"
            run([interpreter, "-I", "-c", code], what="Importing it", log=log, env={})

    tree = workshop.cache.entry("envs", f"{torch.key}-slim-{platform}", fill_tree)
    # The tree is whichever Python's came first, and may be another's after pruning.
    origin = digest(sha256_file(_manifest_of(tree)))[:8]
    return workshop.cache.entry("envs", f"{torch.key}-slim-py{python}-{origin}", fill_view)


def stand_ins_of(folder: Path) -> list[Path]:
    """The real path of each file that stands in for one of NVIDIA's. A whole torch has none."""
    if not (listed := folder / _PLACEHOLDERS_FILE).exists():
        return []
    return [(folder / name).resolve() for name in listed.read_text(encoding="utf-8").splitlines()]


def _is_nvidias(package: _Package) -> bool:
    return str(package["name"]).startswith("nvidia-")


def _dependencies(folder: Path, python: str, workshop: Workshop) -> list[_Package]:
    """All that the torch in `folder` brings with it, but for triton."""
    (installed,) = distributions(name="torch", path=[str(folder)])
    wanted = [text for text in installed.requires or () if not re.match(TRITON, text)]
    target = uv.target_options(python, Platform.host(), workshop.python)
    return uv.resolve(wanted, "--only-binary=:all:", *target)


def _fetch_headers(package: _Package, folder: Path, workshop: Workshop) -> list[str]:
    """Unpack all of a wheel but its binaries, which get placeholders. Returns their names."""
    left_out: list[str] = []

    def choose(wheel: zipfile.ZipFile) -> Collection[str]:
        names = wheel.namelist()
        left_out[:] = [n for n in names if _BINARY.search(n) and not _KEPT_BINARY.search(n)]
        return set(names).difference(left_out)

    _unpack(package, choose, folder, workshop)
    for name in left_out:
        write_placeholder(_inside(folder, name))
    return left_out


def _fetch_differences(package: _Package, tree: Path, folder: Path, workshop: Workshop) -> None:
    held = _identities(_manifest_of(tree).read_bytes())

    def choose(wheel: zipfile.ZipFile) -> Collection[str]:
        (manifest,) = (n for n in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/RECORD", n))
        alike = held & _identities(wheel.read(manifest))
        return set(wheel.namelist()) - {name for name, *_ in alike if ".dist-info/" not in name}

    _unpack(package, choose, folder, workshop)


def _identities(manifest: bytes) -> set[tuple[str, ...]]:
    """What makes each file the same as another wheel's. One with no hash is like no other.

    Some torches compile their libraries again for each Python, to another hash at one size.
    A build only loads those and links to them, so no byte of theirs reaches a wheel.
    """
    return {
        (name, size) if _PYTHON_FREE_LIBRARY.fullmatch(name) else (name, size, file_hash)
        for name, (file_hash, size) in parse_manifest(manifest).items()
        if file_hash
    }


def _unpack(package: _Package, choose: "Choice", folder: Path, workshop: Workshop) -> None:
    from wheelmill._base.remote_zip import read_remote_members

    # Several may fit, and they may be built apart. uv installs the one for the newest glibc.
    url = max((wheel.get("url", "") for wheel in package["wheels"]), key=_glibc_of)
    if not is_address(url):
        raise StepError(f"the index gives no address for {package['name']}")
    for name, content in read_remote_members(url, choose, workshop.reporter).items():
        (path := _inside(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _glibc_of(url: str) -> int:
    return max(map(int, re.findall(r"manylinux_2_(\d+)", url)), default=0)


def _inside(folder: Path, name: str) -> Path:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise StepError(f"a wheel on the index has an unsafe path, {name}")
    return folder / name


def _manifest_of(folder: Path) -> Path:
    return next(folder.glob("torch-*.dist-info/RECORD"))


def _link_the_rest(tree: Path, view: Path) -> None:
    for path in tree.iterdir():
        # The cache's own marks are hidden files.
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if not (view / path.name).exists():
            (view / path.name).symlink_to(path)
        elif path.is_dir():
            _link_the_rest(path, view / path.name)
