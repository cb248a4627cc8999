"""The CUDA versions, Pythons, torches and GPUs of a first matrix: a flag's, or the project's."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from typing import Any, Literal, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.version import Version

from wheelmill._advice.diagnosis import is_on_pypi
from wheelmill._base.errors import InputError, listing
from wheelmill._init.build_scripts import GpuList
from wheelmill._init.builds import Build
from wheelmill._init.shell import Found
from wheelmill._project.package import Package
from wheelmill._project.schema import DEFAULT_TORCH
from wheelmill._targets import versions
from wheelmill._targets.cuda import CPU, Cuda, parse_cuda_or_cpu
from wheelmill._targets.gpus import Target, format_targets
from wheelmill._targets.platform import BUILD_PLATFORMS, LINUX_AARCH64, LINUX_X86_64, Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS, parse_build_cuda, why_toolkit_cannot_target
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_index import TorchWish, build_on
from wheelmill._toolchain.uv import Index
from wheelmill._wheel.requirements import Requirements

DEFAULT_CUDA, _DEFAULT_CUDA_13 = Cuda(12, 8), Cuda(13, 0)
_TITLES = {"cuda": "CUDA", "python": "Python", "torch": "torch"}
Axis = Literal["cuda", "python", "torch"]


@dataclass(frozen=True)
class Wishes:
    cuda: Cuda | None = None
    targets: tuple[Target, ...] | None = None
    torch: str | None = None


class Cell(NamedTuple):
    """As an exclusion spells it. A value is empty where one wheel serves all."""

    platform: str
    cuda: str
    python: str
    torch: str


class Axes:
    """`builds` are those that wheelmill can make, with each axis filled in."""

    def __init__(
        self, package: Package, builds: Sequence[Build], wishes: Wishes, toolbox: Toolbox
    ) -> None:
        self._package, self._wishes, self._toolbox = package, wishes, toolbox
        able = [build for build in builds if build.platform.is_linux or not package.is_triton_only]
        self.builds = able or [Build(_usual_platform(), "")]
        self.notes = ["Triton kernels are precompiled for Linux only."] * (len(able) < len(builds))
        self._resolved: tuple[str, Cuda | None] | None = None
        self._settle_python()
        self._allowed = _allowed_torches(package, self.values("python")[0])
        self._keep("cuda", lambda text: str(parse_cuda_or_cpu(text, parse_build_cuda) or CPU))
        self._settle_torch()
        self._own_torches = self.values("torch")
        if wishes.cuda:
            self._obey("cuda", str(wishes.cuda), lambda text: text.split(".")[0])
        if wishes.torch:
            self._obey("torch", wishes.torch, lambda text: text.rsplit(".", 1)[0])
        self.builds = list(map(self._completed, self.builds))

    def values(self, axis: Axis) -> list[str]:
        texts = {found.text for found in self._found(axis)}
        return sorted(texts, key=lambda text: (Version(text.replace(CPU, "0").rstrip("t")), text))

    def origins(self, axis: Axis) -> list[str]:
        return [found.where for found in self._found(axis)]

    def _found(self, axis: Axis) -> list[Found]:
        return [found for build in self.builds if (found := getattr(build, axis))]

    def platforms(self) -> list[Platform]:
        return [each for each in BUILD_PLATFORMS if any(b.platform == each for b in self.builds)]

    def cudas(self) -> list[Cuda]:
        return [Cuda.parse(text) for text in self.values("cuda") if text != CPU]

    def of_cuda(self, cuda: str) -> list[Build]:
        """On the first platform that has it, since a matrix's settings hold for all platforms."""
        builds = [build for build in self.builds if self.cell(build).cuda == cuda]
        first = min((build.platform for build in builds), key=BUILD_PLATFORMS.index)
        return [build for build in builds if build.platform == first]

    def cell(self, build: Build) -> Cell:
        python = None if self._package.python_tag else build.python
        torch = build.torch if self._package.torch_abi == "unstable" else None
        texts = (found.text if found else "" for found in (build.cuda, python, torch))
        return Cell(str(build.platform), *texts)

    def _set(self, axis: Axis, found: Found | None, builds: Iterable[Build]) -> list[Build]:
        change: dict[str, Any] = {axis: found}
        return [replace(build, **change) for build in builds]

    def _keep(self, axis: Axis, parse: Callable[[str], str], is_silent: bool = False) -> None:
        """Leave out the builds whose value is refused. If that is all, they lose only the value."""
        kept: list[Build] = []
        refused: dict[str, tuple[str, InputError]] = {}
        for build in self.builds:
            found = getattr(build, axis)
            try:
                kept += self._set(axis, found and Found(parse(found.text), found.where), [build])
            except InputError as error:
                refused.setdefault(found.text, (found.where, error))
        for text, (where, reason) in refused.items() if not is_silent else ():
            self.notes.append(
                f"{where}: The wheels for {_TITLES[axis]} {text} are left out. {reason}"
            )
        if all(build.cuda and build.cuda.text == CPU for build in kept):
            lost = (b for b in self.builds if getattr(b, axis) and getattr(b, axis).text in refused)
            kept += self._set(axis, None, lost)
        self.builds = kept

    def _settle_python(self) -> None:
        package = self._package
        allowed = versions.allowed_pythons(
            parse_tag(f"{package.python_tag or 'py3-none'}-any"), package.requires_python
        )

        def parse(text: str) -> str:
            if re.fullmatch(r"3\.?\d", text):
                message = f"wheelmill builds for Python {versions.OLDEST_PYTHON} and later."
                raise InputError("bad-version", message)
            python = versions.parse_python(text)
            if f"{python.rstrip('t')}.99" not in allowed or (package.python_tag and "t" in python):
                raise InputError("conflict", "The package's requires-python rules it out.")
            return python

        if not (usual := versions.choose_python(allowed, versions.RUNNING_PYTHON)):
            raise InputError(
                "conflict",
                f"{package.folder} requires Python '{package.requires_python}', which rules out "
                f"every version from {versions.OLDEST_PYTHON} on. Widen requires-python.",
            )
        if package.python_tag:  # one Python builds the wheels for all
            builds = self.builds
            self._keep("python", parse, is_silent=True)
            oldest = self.values("python")[:1]
            found = next((each for each in self._found("python") if [each.text] == oldest), None)
            self.builds = self._set("python", found, builds)
        else:
            self._keep("python", parse)
        self.builds = [replace(b, python=b.python or Found(usual, "")) for b in self.builds]

    def _settle_torch(self) -> None:
        package, allowed, wished = self._package, self._allowed, self._wishes.torch

        def parse(text: str) -> str:
            torch = versions.parse_torch(text)
            if Version(torch).major > 9:
                raise InputError("bad-version", "That names an image, and no release of torch.")
            if allowed is not None and not allowed.contains(torch, prereleases=True):
                raise InputError("conflict", f"The package requires torch{allowed}.")
            return torch

        if wished and not self._uses_torch:
            raise InputError("conflict", f"{package.folder} does not use torch. Drop --torch.")
        if wished and wished not in (allowed or SpecifierSet()):
            message = f"{package.folder} requires torch{allowed}, not {wished}. Change --torch."
            raise InputError("conflict", message)
        builds = self.builds
        self._keep("torch", parse, is_silent=package.torch_abi != "unstable")
        if package.torch_abi == "none" and self.values("torch")[1:]:
            self.notes.append(
                f"{self.origins('torch')[0]}: This builds for several torches, but the package's "
                "build files show none. If its wheels need one torch each, put "
                '`torch-abi = "unstable"` under [tool.wheelmill], and write the matrix again.'
            )
        if package.torch_abi != "unstable":  # one torch builds the wheels for all
            oldest = self.values("torch")[:1] if self._uses_torch else []
            found = next((each for each in self._found("torch") if [each.text] == oldest), None)
            self.builds = self._set("torch", found, builds)

    @property
    def _uses_torch(self) -> bool:
        package = self._package
        return (
            package.torch_abi != "none"
            or bool(package.declared.triton)
            or self._allowed is not None
        )

    def _obey(self, axis: Axis, wished: str, family: Callable[[str], str]) -> None:
        """The flag replaces the project's nearest value, and keeps what goes with that."""
        found = Found(wished, f"--{axis}")
        for key in (str, family):
            alike = [
                b for b in self.builds if (f := getattr(b, axis)) and key(f.text) == key(wished)
            ]
            if alike:
                self.builds = self._set(axis, found, alike)
                return
        builds = [b for b in self.builds if not b.cuda or b.cuda.text != CPU] or self.builds
        if self._found(axis) and self._package.torch_abi == "unstable":
            other: Axis = "torch" if axis == "cuda" else "cuda"
            if other == "torch" or not self._wishes.cuda:
                builds = self._set(other, None, builds)
        self.builds = self._set(axis, found, builds)

    def _completed(self, build: Build) -> Build:
        package, torch, cuda = self._package, build.torch, build.cuda
        is_new = torch and torch.where == "--torch" and torch.text not in self._own_torches
        if self._uses_torch and (not torch or is_new):
            wanted = torch.text if torch else DEFAULT_TORCH
            is_allowed = wanted in (self._allowed or SpecifierSet())
            requirement = f"torch=={wanted}" if is_allowed else f"torch{self._allowed}"
            version, built_for = self._resolve_torch(requirement)
            torch = Found(version, torch.where if torch else "")
            is_whole = package.torch_abi != "none" and not package.declared.torch_headers_only
            if is_whole and (not cuda or cuda.where == "--cuda"):
                matching = matching_cuda(version, built_for, self._wishes.cuda)
                cuda = cuda or Found(str(matching), "")
        is_newer = (
            torch and package.torch_abi == "unstable" and is_on_pypi(torch.text, 13, LINUX_X86_64)
        )
        usual = Found(str(_DEFAULT_CUDA_13 if is_newer else DEFAULT_CUDA), "")
        return replace(build, torch=torch, cuda=cuda or usual)

    def _resolve_torch(self, requirement: str) -> tuple[str, Cuda | None]:
        """The version that the usual index has, and its CUDA version, as a build will find them."""
        if not self._resolved:
            python = self.values("python")[0]
            (found,) = Index().find(requirement, python, _usual_platform())
            wish = TorchWish(Version(found["version"]).public, python, _usual_platform())
            self._resolved = wish.version, build_on(Index(), wish, self._toolbox).cuda
        return self._resolved

    def gpus(self, fallback: Sequence[GpuList]) -> dict[Cuda, GpuList]:
        """Empty if nothing names any. A CUDA version that can build none of them is left out."""
        if targets := self._wishes.targets:
            reasons = {cuda: why_toolkit_cannot_target(cuda, targets) for cuda in self.cudas()}
            for cuda, reason in filter(lambda item: item[1], reasons.items()):
                message = f"CUDA {cuda} cannot build these GPUs: {reason}."
                if all(reasons.values()):
                    raise InputError("unsupported-gpu", f"{message} Change either.")
                self.notes.append(f"{message} It is left out.")
                self.builds = [b for b in self.builds if self.cell(b).cuda != str(cuda)]
            return dict.fromkeys(self.cudas(), GpuList(targets, "--gpus"))
        of_others = next((build.gpus for build in self.builds if build.gpus), ())
        lists = {}
        for cuda in self.cudas():
            choices = self.of_cuda(str(cuda))[-1].gpus or fallback or of_others
            if choices and (chosen := self._buildable(cuda, choices)):
                lists[cuda] = chosen
        other: dict[tuple[str, str], None] = {}
        for build in self.builds:
            ours = lists.get(parse_cuda_or_cpu(self.cell(build).cuda) or Cuda(0))
            if ours and build.gpus and ours.where not in (each.where for each in build.gpus):
                other[build.gpus[0].where, format_targets(build.gpus[0].targets)] = None
        if other:
            self.notes.append(
                "A matrix has one GPU list for each CUDA version, whatever the platform or torch. "
                f"So these are not carried over: {listing(f'{t} ({w})' for w, t in other)}."
            )
        return lists

    def _buildable(self, cuda: Cuda, choices: Sequence[GpuList]) -> GpuList | None:
        cannot = partial(why_toolkit_cannot_target, cuda)
        chosen = next((each for each in choices if not cannot(each.targets)), choices[0])
        if len({each.targets for each in choices}) > 1:
            places = listing(dict.fromkeys(each.where for each in choices))
            self.notes.append(
                f"init cannot tell which GPU list holds, of {places}. "
                "Each CUDA version got the first that it can build. Check `gpus`."
            )
        if self._package.is_triton_only:  # its JIT serves later GPUs, and it has no PTX
            chosen = replace(chosen, targets=tuple(Target(each.arch) for each in chosen.targets))
        if not (reason := cannot(chosen.targets)):
            return chosen
        able = [target for target in chosen.targets if not cannot([target])]
        if able and max(chosen.targets).kind == "ptx":  # so that later GPUs are still served
            able.append(Target(max(able).arch.plain, "ptx"))
        self.notes.append(
            f"{chosen.where}: CUDA {cuda} cannot build all of these GPUs ({reason}), so its wheels "
            "go without those."
        )
        return GpuList(tuple(sorted(set(able))), chosen.where) if able else None

    def exclusions(self) -> list[dict[str, list[str]]]:
        """Few, and each as wide as it can be, which leave just the project's own wheels."""
        wanted = dict.fromkeys(map(self.cell, self.builds))
        columns = [list(dict.fromkeys(column)) for column in zip(*wanted, strict=True)]
        missing = [Cell(*cell) for cell in product(*columns) if cell not in wanted]
        axes = [axis for axis, column in zip(Cell._fields, columns, strict=True) if column[1:]]
        rules: list[dict[str, list[str]]] = []
        for keys in (keys for size in (2, 3, 4) for keys in combinations(axes, size)):

            def part(cell: Cell, keys: tuple[str, ...] = keys) -> tuple[str, ...]:
                return tuple(getattr(cell, key) for key in keys)

            needed, lasts = set(map(part, wanted)), dict[tuple[str, ...], list[str]]()
            for *start, last in dict.fromkeys(p for p in map(part, missing) if p not in needed):
                lasts.setdefault(tuple(start), []).append(last)
            missing = [cell for cell in missing if part(cell) in needed]
            rules += (
                dict(zip(keys, (*([each] for each in start), last), strict=True))
                for start, last in lasts.items()
            )
        return rules


def _usual_platform() -> Platform:
    """For a project that names none. Elsewhere, the usual index's torch says nothing of CUDA."""
    return LINUX_AARCH64 if Platform.host() == LINUX_AARCH64 else LINUX_X86_64


def _allowed_torches(package: Package, python: str) -> SpecifierSet | None:
    """None if the package does not require torch."""
    both = (*package.requirements.all, *package.build_requirements.all)
    ranges = Requirements(both, _usual_platform(), versions.series(python.rstrip("t"))).torch
    return ranges[0].specifier if ranges else None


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
