"""A first matrix that builds as it stands: one CUDA version, one Python and one torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.version import Version

from wheelmill._base.errors import InputError
from wheelmill._base.git import git_output
from wheelmill._project.matrix import SCHEMA_FILE, editor_comment
from wheelmill._project.package import Package
from wheelmill._project.schema import DEFAULT_TORCH
from wheelmill._targets import versions
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target, format_targets, parse_targets
from wheelmill._targets.toolkits import BUILD_TOOLKITS, why_toolkit_cannot_target
from wheelmill._toolchain.toolbox import Toolbox, linux_host
from wheelmill._toolchain.torch_index import TorchWish, build_on
from wheelmill._toolchain.uv import Index
from wheelmill._wheel.requirements import Requirements

_DEFAULT_CUDA = Cuda(12, 8)
_GROUPS = {"sm80": "8.0, 8.6, 8.9", "sm90": "9.0", "sm100": "10.0", "sm120": "12.0"}


@dataclass(frozen=True)
class Wishes:
    cuda: Cuda | None = None
    targets: tuple[Target, ...] | None = None
    torch: str | None = None


def render_matrix(package: Package, path: str, wishes: Wishes, toolbox: Toolbox) -> str:
    python, cuda, torch = _choose_python(package), wishes.cuda, None
    allowed = _allowed_torches(package, python)
    if package.torch_abi != "none" or allowed is not None:
        requirement = _torch_requirement(package, allowed or SpecifierSet(), wishes.torch)
        torch, torch_cuda = _resolve_torch(requirement, python, toolbox)
        if package.torch_abi != "none" and not package.declared.torch_headers_only:
            cuda = matching_cuda(torch, torch_cuda, cuda)
    elif wishes.torch:
        raise InputError("conflict", f"{package.folder} does not use torch. Drop --torch.")
    cuda = cuda or _DEFAULT_CUDA
    is_plain = re.fullmatch(r"[\w./][\w./-]*", path, re.ASCII)
    lines = [
        editor_comment(Path(SCHEMA_FILE)),
        "# Every wheel that this project ships: `wheelmill plan` lists them.",
        "# After a change, run `wheelmill lock`.",
        "schema: 1",
        "",
        "packages:",
        f"  - path: {path if is_plain else json.dumps(path, ensure_ascii=False)}",
    ]
    if package.python_tag:
        lines.append(f"    python: {python}  # builds the wheels, which serve other Pythons too")
    else:
        lines.append(f"    python: [{python}]  # each gets its own wheels")
    if package.torch_abi == "unstable":
        lines.append(
            f"    torch: [{torch}]  # each gets its own wheels, and must match CUDA's major"
        )
    lines += ["", f"cuda: [{cuda}]", "", *_gpu_lines(cuda, wishes.targets)]
    lines += ["", f"platforms: [{linux_host()}]"]
    if package.stable_abi:
        lines += ["", "torch:", f"  build: {torch}"]
    lines += ["", "# The variant that goes to PyPI, without a local version."]
    lines += [f"default: {{cuda: {cuda}, gpus: all}}", "", "tests:"]
    lines.append(f"  - {{python: {python}{f', torch: {torch}' if torch else ''}}}")
    return "\n".join(lines) + "\n"


def render_release(root: Path) -> str:
    # A project's own site/ must be neither ignored nor written to.
    folder = ", folder: wheel-index" if git_output(root, "ls-files", "--", "site") else ""
    lines = [
        "",
        "# Where a version's tag sends the files. Delete each line that you do not want.",
        "release:",
        "  repository: pypi  # the sdist and the default variant",
        "  github: public  # every file, on this repository's release page",
        f"  index: {{url: pages, files: github{folder}}}  # on GitHub Pages, for pip and uv",
    ]
    return "\n".join(lines) + "\n"


def _gpu_lines(cuda: Cuda, targets: tuple[Target, ...] | None) -> list[str]:
    if targets:
        if reason := why_toolkit_cannot_target(cuda, targets):
            message = f"CUDA {cuda} cannot build these GPUs: {reason}. Change either."
            raise InputError("unsupported-gpu", message)
        return [f"gpus: [{format_targets(targets, ', ')}]"]
    lines = ["# One wheel per group, and one more that holds them all.", "gpus:"]
    for name, group in _GROUPS.items():
        if not why_toolkit_cannot_target(cuda, parse_targets(group)):
            lines.append(f"  {name}: [{group}]")
    return lines


def _choose_python(package: Package) -> str:
    tags = parse_tag(f"{package.python_tag or 'py3-none'}-any")
    pythons = versions.allowed_pythons(tags, package.requires_python)
    if python := versions.choose_python(pythons, versions.RUNNING_PYTHON):
        return python
    raise InputError(
        "conflict",
        f"{package.folder} requires Python '{package.requires_python}', which rules out every "
        f"version from {versions.OLDEST_PYTHON} on. Widen requires-python.",
    )


def _allowed_torches(package: Package, python: str) -> SpecifierSet | None:
    """None if the package does not require torch."""
    both = (*package.requirements.all, *package.build_requirements.all)
    ranges = Requirements(both, linux_host(), versions.series(python)).torch
    return ranges[0].specifier if ranges else None


def _torch_requirement(package: Package, allowed: SpecifierSet, wished: str | None) -> str:
    if wished and wished not in allowed:
        message = f"{package.folder} requires torch{allowed}, not {wished}. Change --torch."
        raise InputError("conflict", message)
    torch = wished or DEFAULT_TORCH
    return f"torch=={torch}" if torch in allowed else f"torch{allowed}"


def _resolve_torch(requirement: str, python: str, toolbox: Toolbox) -> tuple[str, Cuda | None]:
    """The version that the usual index has, and its CUDA version, as a build will find them."""
    (found,) = Index().find(requirement, python, linux_host())
    version = Version(found["version"]).public
    return version, build_on(Index(), TorchWish(version, python, linux_host()), toolbox).cuda


def matching_cuda(torch: str, torch_cuda: Cuda | None, wished: Cuda | None) -> Cuda:
    """An extension that is built with a whole torch must share its CUDA major version."""
    matching = [cuda for cuda in BUILD_TOOLKITS if torch_cuda and cuda.major == torch_cuda.major]
    if not matching or (wished and wished not in matching):
        built_for = f"CUDA {torch_cuda}" if torch_cuda else "the CPU only"
        other = f", or one of {', '.join(map(str, matching))} with --cuda" if matching else ""
        raise InputError(
            "no-such-torch",
            f"The index's torch {torch} is built for {built_for}, and an extension must share its "
            f"CUDA major version. Choose another with --torch{other}.",
        )
    return wished or next((cuda for cuda in matching if cuda == torch_cuda), matching[0])
