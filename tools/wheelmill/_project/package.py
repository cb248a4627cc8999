"""What a project says about itself, read from its files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelmill._base.errors import InputError
from wheelmill._project.declarations import TestDeclarations, read_declarations, read_toml
from wheelmill._project.identity import read_identity
from wheelmill._project.schema import PackageEntry
from wheelmill._wheel.record import GpuException

_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "CMakeLists.txt")
# What the setup.py of a project that declares no build system takes for granted.
_LEGACY_REQUIRES = ("setuptools", "wheel", "packaging")


@dataclass(frozen=True)
class Package:
    folder: Path
    name: str  # empty, like the version, while only the build backend can tell
    version: str
    dynamic: bool  # whether the version had to come from the backend
    build_requires: tuple[str, ...]
    dependencies: tuple[str, ...]
    requires_python: SpecifierSet
    torch_abi: str  # stable, unstable or none
    torch_headers_only: bool
    python_tag: str | None  # None: one wheel per Python version
    env: Mapping[str, str]
    pure_env: Mapping[str, str] | None  # None: the package has no pure wheel
    toolchain: tuple[str, ...]
    memory_per_job: int
    gpu_exceptions: tuple[GpuException, ...]
    test: TestDeclarations

    @property
    def stable_abi(self) -> bool:
        return self.torch_abi == "stable"

    @property
    def file_stem(self) -> str:
        return self.name.replace("-", "_")

    def identified_as(self, name: str, version: str) -> "Package":
        try:
            public = Version(version).public if version else ""
        except InvalidVersion:
            message = f"{self.folder}: '{version}' is not a version. Write one like 1.0.0."
            raise InputError(message) from None
        return replace(self, name=canonicalize_name(name), version=public)


def load_package(folder: Path, entry: PackageEntry) -> Package:
    if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise InputError(f"{folder} has no pyproject.toml or setup.py. Name the project's folder.")
    path = folder / "pyproject.toml"
    pyproject = read_toml(path) if path.is_file() else {}
    declared = read_declarations(path, pyproject)
    project, tools = pyproject.get("project", {}), pyproject.get("tool", {})
    name, version = read_identity(folder, project)
    return Package(
        folder=folder,
        name="",
        version="",
        dynamic=not (name and version),
        build_requires=tuple(pyproject.get("build-system", {}).get("requires", _LEGACY_REQUIRES)),
        dependencies=tuple(project.get("dependencies", ())),
        requires_python=_python_range(folder, project.get("requires-python", "")),
        torch_abi=declared.torch_abi or _guess_torch_abi(folder),
        torch_headers_only=declared.torch_headers_only,
        python_tag=declared.python_tag or _scikit_build_python_tag(tools) or _abi3_tag(folder),
        env=declared.env | entry.env,
        pure_env=declared.pure_env,
        toolchain=(*declared.toolchain, *entry.toolchain),
        memory_per_job=declared.memory_per_job,
        gpu_exceptions=declared.gpu_exceptions,
        test=declared.test,
    ).identified_as(str(name or ""), str(version or ""))


def _python_range(folder: Path, text: str) -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        message = f"{folder}: requires-python, '{text}', is not a range. Write one like '>=3.10'."
        raise InputError(message) from None


def _abi3_tag(folder: Path) -> str | None:
    """setuptools takes the tag from bdist_wheel's py_limited_api option."""
    for path in filter(Path.is_file, (folder / "setup.py", folder / "setup.cfg")):
        option = rb"(?m)^[^#\n]*py_limited_api['\"]?\s*[:=]\s*['\"]?(cp3\d+)"
        if found := re.search(option, path.read_bytes()):
            return f"{found[1].decode()}-abi3"
    return None


def _guess_torch_abi(folder: Path) -> str:
    """Unstable is the safe guess for a torch project: it only makes the wheel's pin tighter."""
    texts = ((folder / name).read_bytes() for name in _BUILD_FILES if (folder / name).is_file())
    return "unstable" if any(re.search(rb"(?i)\btorch\b", text) for text in texts) else "none"


def _scikit_build_python_tag(tools: Mapping[str, Any]) -> str | None:
    api = tools.get("scikit-build", {}).get("wheel", {}).get("py-api", "")
    if api == "py3":
        return "py3-none"
    return f"{api}-abi3" if re.fullmatch(r"cp3\d+", api) else None
