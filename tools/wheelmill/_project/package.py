"""What a project says about itself, read from its files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from wheelmill._base.errors import InputError
from wheelmill._base.git import Commit, git_output, read_commit
from wheelmill._project.address import inner_path
from wheelmill._project.build_files import BuildFiles
from wheelmill._project.mentions import Mentions
from wheelmill._project.pyproject import (
    PER_PYTHON,
    Declarations,
    Pyproject,
    TorchAbi,
    overlaid,
    read_toml,
)
from wheelmill._project.schema import PackageEntry
from wheelmill._project.snapshot import Tree, check_is_project
from wheelmill._project.version import setup_literals
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import ANY_PLATFORM
from wheelmill._targets.versions import parse_version
from wheelmill._wheel.readers.distribution import read_headers
from wheelmill._wheel.requirements import Requirements, without_torch


@dataclass(frozen=True)
class Identity:
    name: str  # normalised
    version: str  # public: the label is wheelmill's to add


def read_identity(
    folder: Path, name: str | None = None, version: str | None = None
) -> Identity | None:
    """`name` and `version` are what pyproject.toml says. None: only the build backend can tell."""
    name, version = _stated(folder, name, version)
    if not name or not version:
        return None
    return Identity(name, parse_version(version).public)


def _stated(folder: Path, name: str | None, version: str | None) -> tuple[str | None, str | None]:
    if (folder / "PKG-INFO").is_file():
        headers = read_headers((folder / "PKG-INFO").read_bytes())
        name, version = (next(iter(headers.get(key, ())), None) for key in ("name", "version"))
    else:
        literals = {k: str(node.value) for k, node in setup_literals(folder / "setup.py").items()}
        name, version = name or literals.get("name"), version or literals.get("version")
    return name and canonicalize_name(name), version


@dataclass(frozen=True)
class Package:
    tree: Tree
    identity: Identity | None  # None: only the build backend can tell
    build_backend: str | None
    build_requires: tuple[str, ...]  # as typed, but for torch
    build_requirements: Requirements
    requirements: Requirements
    requires_python: SpecifierSet
    declared: Declarations  # its own and the matrix's. The fields below settle what they leave open
    torch_abi: TorchAbi
    why_torch: str | None
    python_tag: str | None  # None: one wheel per Python version
    is_triton_only: bool = False  # it has precompiled Triton kernels, and nothing for a compiler
    entry: PackageEntry | None = None
    stated_name: str | None = None  # its files may give that, though not its version

    @property
    def folder(self) -> Path:
        return self.tree.folder

    @cached_property
    def mentions(self) -> Mentions:
        return Mentions(self.folder)

    @property
    def stable_abi(self) -> bool:
        return self.torch_abi == "stable"

    @property
    def title(self) -> str:
        return self.identity.name if self.identity else self.folder.name

    @property
    def sdist_needs_toolkit(self) -> bool:
        """A setup.py lists its CUDA sources only when it finds one, and Meson configures first."""
        has_script = (self.folder / "setup.py").is_file() or self.build_backend == "mesonpy"
        return has_script and not self.is_triton_only

    def required_names(self) -> list[str]:
        """As far as its files tell. An sdist's PKG-INFO has what setup.py computes."""
        info = self.folder / "PKG-INFO"
        stated = read_headers(info.read_bytes()).get("requires-dist", []) if info.is_file() else []
        texts = (text for text in stated if not re.search(r"\bextra\s*==", text))
        names = [name for text in texts for name in re.findall(r"^[\w.-]+", text)]
        return [*names, *(each.name for each in self.requirements.required)]

    def commit(self) -> Commit | None:
        """Of the user's own checkout, or of upstream's."""
        return self.tree.snapshot.commit if self.tree.snapshot else read_commit(self.folder)

    def tags(self) -> list[str] | None:
        """Of that checkout. None where it has none, being shallow or cloned without them."""
        history = self.tree.snapshot.history if self.tree.snapshot else None
        checkout = self.tree.origin or self.folder
        place = history.git_dir if history else checkout
        tags = git_output(place, "tag") or ""
        is_shallow = git_output(place, "rev-parse", "--is-shallow-repository") == "true"
        asks_for_none = git_output(
            checkout, "config", "--get-regexp", "--", r"\.tagopt$", "--no-tags"
        )
        return None if (is_shallow or asks_for_none) and not tags else tags.splitlines()


def load_package(
    place: Path | Tree, entry: PackageEntry | None = None, cuda: Cuda | None = None
) -> Package:
    """`entry` is what a matrix adds to the package's own declarations."""
    tree = place if isinstance(place, Tree) else Tree(place)
    try:
        return _load(tree, entry, cuda)
    except InputError as error:
        raise InputError(error.code, tree.in_users_words(str(error))) from None


def _granted_nothing(declared: Declarations) -> Declarations:
    """Somebody else's project may not choose which of the user's variables it sees."""
    test = declared.test.model_copy(update={"pass_env": ()})
    return declared.model_copy(update={"pass_env": (), "test": test})


def _load(tree: Tree, entry: PackageEntry | None, cuda: Cuda | None) -> Package:
    check_is_project(tree)
    folder = tree.folder
    path = folder / "pyproject.toml"
    pyproject = read_toml(path, Pyproject) if path.is_file() else Pyproject()
    declared = _granted_nothing(pyproject.declared) if tree.upstream else pyproject.declared
    declared = (overlaid(declared, entry) if entry else declared).with_cuda(cuda)
    if declared.torch_headers_only and declared.torch_abi != "stable":
        message = f'{path}: torch-headers-only needs torch-abi = "stable". Set or drop it.'
        raise InputError("conflict", message)
    if declared.pure and declared.triton:
        message = f"{path}: a pure package has no precompiled Triton kernels. Drop one."
        raise InputError("conflict", message)
    project, build_requires = pyproject.project, pyproject.build_system.requires

    def parsed(texts: Iterable[str]) -> Requirements:
        pythons = project.requires_python.to_range()
        return Requirements(tuple(map(Requirement, texts)), ANY_PLATFORM, pythons)

    build_requires = _replaced_by(build_requires, declared.build_requires)
    why_torch = _why_torch(folder, declared, parsed(build_requires), bool(entry and entry.torch))
    is_triton_only = _is_triton_only(folder, declared)
    python_tag = declared.python_tag or _tag_of_py_api(pyproject.py_api) or _abi3_tag(folder)
    python_tag = python_tag or ("py3-none" if is_triton_only else PER_PYTHON)
    return Package(
        tree=tree,
        identity=read_identity(folder, project.name, project.version),
        build_backend=pyproject.build_system.build_backend,
        build_requires=without_torch(build_requires),
        build_requirements=parsed(build_requires),
        requirements=parsed((*project.dependencies, *declared.dependencies)),
        requires_python=project.requires_python,
        declared=declared,
        # The safe guess, since it only makes a pin tighter. The built symbols have the last word.
        torch_abi=declared.torch_abi
        or ("unstable" if why_torch and not is_triton_only else "none"),
        why_torch=why_torch,
        python_tag=None if python_tag == PER_PYTHON else python_tag,
        is_triton_only=is_triton_only,
        entry=entry,
        stated_name=_stated(folder, project.name, project.version)[0],
    )


def _is_triton_only(folder: Path, declared: Declarations) -> bool:
    if not declared.triton:
        return False
    if not (folder / inner_path(declared.triton.script, "Triton script")).is_file():
        raise InputError(
            "cannot-read",
            f"{folder} has no {declared.triton.script}, which [tool.wheelmill.triton] names as its "
            "script. Give the path from the project's folder.",
        )
    return not BuildFiles(folder).compiles_something()


def _replaced_by(own: tuple[str, ...], given: tuple[str, ...]) -> tuple[str, ...]:
    """A given requirement takes the place of the project's own of that name."""
    names = {canonicalize_name(Requirement(text).name) for text in given}
    kept = (text for text in own if canonicalize_name(Requirement(text).name) not in names)
    return (*kept, *given)


def _why_torch(
    folder: Path, declared: Declarations, build_requires: Requirements, is_offered: bool
) -> str | None:
    if declared.torch_abi:
        return None if declared.torch_abi == "none" else f"its torch-abi is {declared.torch_abi}"
    if build_requires.needs_torch:
        return "torch is among its build requirements"
    files = BuildFiles(folder)
    if is_offered and files.mentions_torch():
        return "a torch is listed for it, and its build files mention one"
    return files.why_torch_is_needed()


def _abi3_tag(folder: Path) -> str | None:
    """setuptools takes the tag from bdist_wheel's py_limited_api option."""
    for path in filter(Path.is_file, (folder / "setup.py", folder / "setup.cfg")):
        option = rb"(?m)^[^#\n]*py_limited_api['\"]?\s*[:=]\s*['\"]?(cp3\d+)"
        if found := re.search(option, path.read_bytes()):
            return f"{found[1].decode()}-abi3"
    return None


def _tag_of_py_api(api: str | None) -> str | None:
    """scikit-build-core's setting."""
    if api == "py3":
        return "py3-none"
    return f"{api}-abi3" if api and re.fullmatch(r"cp3\d+", api) else None
