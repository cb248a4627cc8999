"""What a project says about itself, read from its files."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from wheelmill._base.errors import InputError
from wheelmill._project.identity import Identity, read_identity
from wheelmill._project.pyproject import Declarations, Pyproject, TorchAbi, read_toml
from wheelmill._project.schema import PackageEntry
from wheelmill._targets.platform import ANY_PLATFORM
from wheelmill._wheel.requirements import Requirements, without_torch

_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "CMakeLists.txt")


@dataclass(frozen=True)
class Package:
    folder: Path
    identity: Identity | None  # None: only the build backend can tell
    build_requires: tuple[str, ...]  # as typed, but for torch
    build_requirements: Requirements
    requirements: Requirements
    requires_python: SpecifierSet
    declared: Declarations  # the fields below settle what these leave open, or the matrix adds to
    torch_abi: TorchAbi
    python_tag: str | None  # None: one wheel per Python version
    env: Mapping[str, str]
    toolchain: tuple[str, ...]

    @property
    def stable_abi(self) -> bool:
        return self.torch_abi == "stable"

    @property
    def title(self) -> str:
        return self.identity.name if self.identity else self.folder.name

    @property
    def sdist_needs_toolkit(self) -> bool:
        """A setup.py lists its CUDA sources only when it finds one."""
        return (self.folder / "setup.py").is_file()


def load_package(folder: Path, entry: PackageEntry | None = None) -> Package:
    """`entry` is what a matrix adds to the package's own declarations."""
    if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise InputError(f"{folder} has no pyproject.toml or setup.py. Name the project's folder.")
    path = folder / "pyproject.toml"
    pyproject = read_toml(path, Pyproject) if path.is_file() else Pyproject()
    declared, project = pyproject.declared, pyproject.project
    build_requires = pyproject.build_system.requires

    def parsed(texts: Iterable[str]) -> Requirements:
        pythons = project.requires_python.to_range()
        return Requirements(tuple(map(Requirement, texts)), ANY_PLATFORM, pythons)

    return Package(
        folder=folder,
        identity=read_identity(folder, project.name, project.version),
        build_requires=without_torch(build_requires),
        build_requirements=parsed(build_requires),
        requirements=parsed(project.dependencies),
        requires_python=project.requires_python,
        declared=declared,
        torch_abi=declared.torch_abi or _guess_torch_abi(folder),
        python_tag=declared.python_tag or _tag_of_py_api(pyproject.py_api) or _abi3_tag(folder),
        env=declared.env | (entry.env if entry else {}),
        toolchain=(*declared.toolchain, *(entry.toolchain if entry else ())),
    )


def _abi3_tag(folder: Path) -> str | None:
    """setuptools takes the tag from bdist_wheel's py_limited_api option."""
    for path in filter(Path.is_file, (folder / "setup.py", folder / "setup.cfg")):
        option = rb"(?m)^[^#\n]*py_limited_api['\"]?\s*[:=]\s*['\"]?(cp3\d+)"
        if found := re.search(option, path.read_bytes()):
            return f"{found[1].decode()}-abi3"
    return None


def _guess_torch_abi(folder: Path) -> TorchAbi:
    """Unstable is the safe guess for a torch project: it only makes the wheel's pin tighter."""
    texts = ((folder / name).read_bytes() for name in _BUILD_FILES if (folder / name).is_file())
    return "unstable" if any(re.search(rb"(?i)\btorch\b", text) for text in texts) else "none"


def _tag_of_py_api(api: str | None) -> str | None:
    """scikit-build-core's setting."""
    if api == "py3":
        return "py3-none"
    return f"{api}-abi3" if api and re.fullmatch(r"cp3\d+", api) else None
