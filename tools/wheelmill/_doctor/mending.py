"""A fault in the user's words, and the commands that mend it in their environment."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from wheelmill._advice.diagnosis import is_on_pypi, pypi_torch_for
from wheelmill._advice.machine import Machine, Status
from wheelmill._base.errors import listing
from wheelmill._base.units import quoted
from wheelmill._doctor.environment import Environment
from wheelmill._doctor.importing import Change
from wheelmill._doctor.package import Package
from wheelmill._doctor.releases import Search, search_releases
from wheelmill._loader.nvidia_wheels import load_table, packages_with
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.hosting import PYTORCH_INDEX, fill_address
from wheelmill._targets.label import Label
from wheelmill._targets.libraries import cuda_library_named, stem
from wheelmill._wheel.requirements import TorchRange, names_torch

# uv takes pip's names for all of these.
_AGAIN, _UNCACHED = ("--force-reinstall", "--no-deps"), "--no-cache-dir"


class Mend(NamedTuple):
    advice: str
    commands: tuple[str, ...] = ()  # to be run in this order


@dataclass(frozen=True)
class Fault:
    culprit: str  # a package's name, a variable's, or `driver`
    status: Status
    message: str
    mends: tuple[Mend, ...] = ()  # any one of them
    error: str | None = None  # the last words of Python or the loader
    also_stops: tuple[str, ...] = ()  # packages that fail through it
    topic: str = "import"  # `import`, or what else is amiss, such as `gpu`, `driver` or `torch`


def mend_by(change: Change) -> Mend:
    command = f"unset {change.variable}"
    if change.value is not None:
        command = f"export {change.variable}={shlex.quote(change.value)}"
    return Mend("Change it in this shell, and wherever it is set", (command,))


def on_search_path(folders: Iterable[Path]) -> str:
    """An empty entry would stand for the working folder."""
    joined = shlex.quote(os.pathsep.join(dict.fromkeys(map(str, folders))))
    return f'export LD_LIBRARY_PATH={joined}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'


class Mender:
    def __init__(self, environment: Environment, machine: Machine, may_search: bool) -> None:
        self.environment, self.machine, self._may_search = environment, machine, may_search
        packages = environment.packages
        by_uv = sum(package.installer == "uv" for package in packages.values())
        self._has_uv = "pip" not in packages or 2 * by_uv > len(packages)

    def install(self, *words: str) -> str:
        return self._command("install", words)

    def uninstall(self, *packages: Package) -> str:
        return self._command(
            "uninstall", [*["-y"] * (not self._has_uv), *(p.name for p in packages)]
        )

    def _command(self, verb: str, words: Sequence[str]) -> str:
        """It names the Python, so that it reaches this environment from any shell."""
        python = str(self.environment.python)
        if self._has_uv:
            return " ".join(map(quoted, ["uv", "pip", verb, "--python", python, *words]))
        return " ".join(map(quoted, [python, "-m", "pip", verb, *words]))

    def reinstall(self, package: Package, is_changed: bool = False) -> Mend:
        """uv links files from its cache, so a change to one is a change to both."""
        if package.is_built_from_source:
            return self.rebuild(package, "Build it again")
        advice, source = f"Install {package.name} again", _source_of(package)
        if package.version.local and not package.origin:
            if index := self._torch_index(package):
                source += index
            else:
                advice += ", and add the index that it came from"
        return Mend(advice, (self.install(*_AGAIN, *[_UNCACHED] * is_changed, *source),))

    def rebuild(self, package: Package, advice: str, variables: str = "") -> Mend:
        """Without isolation, so that the build sees this environment's torch."""
        source = _source_of(package)
        if not package.origin:
            source = ["--no-binary", package.name, f"{package.name}=={package.version.public}"]
        command = self.install(*_AGAIN, _UNCACHED, "--no-build-isolation", *source)
        return Mend(advice, (f"{variables} {command}".strip(),))

    def other_release(self, package: Package, versions: str, advice: str) -> Mend:
        """The installer chooses among `versions`, and may not move torch."""
        words = ["--only-binary", package.name, f"{package.name}{versions}"]
        if torch := self.environment.packages.get("torch"):
            words += [f"torch=={torch.version}", *self._torch_index(torch)]
        return Mend(advice, (self.install(*words),))

    def _suiting_release(self, package: Package, versions: str) -> Mend:
        """A command only for one that was read, since the newest may fail as this one does."""
        environment, search = self.environment, Search(None, ())
        install: list[str | Path] = [environment.python, "-I", "-m", "pip", "install"]
        if self._has_uv:
            install = [find_uv_bin(), "pip", "install", "--python", environment.python]
        if self._may_search:
            search = search_releases(package, versions, install, environment, self.machine)
        if search.found:
            advice = f"Take {search.found}, the newest release whose files suit this machine"
            return self.other_release(package, f"=={search.found}", advice)
        advice = "Take another release, or build it from source"
        if search.unfit:
            advice += f". These do not suit either: {listing(search.unfit, 6)}"
        return Mend(advice + ". The search of its index ran out of time" * search.is_late)

    def later_release(self, package: Package) -> Mend:
        return self._suiting_release(package, f">{package.version.public}")

    def _torch_index(self, package: Package) -> list[str]:
        """PyTorch's own gives torch and its companions one and the same label."""
        torch = self.environment.packages.get("torch")
        label = Label.in_version(package.version)
        is_theirs = torch and torch.version.local == package.version.local
        if not torch or not is_theirs or not (label.cuda or label.is_for_cpu):
            return []
        return ["--extra-index-url", fill_address(PYTORCH_INDEX, str(torch.version), label.cuda)]

    def torch_range_of(self, package: Package) -> TorchRange | None:
        asked = filter(names_torch, self.environment.requirements_of(package))
        return next((TorchRange(each.specifier) for each in asked if each.specifier), None)

    def for_this_torch(self, package: Package) -> tuple[Mend, ...]:
        """For a package that was built for another torch."""
        torch, wanted = self.environment.packages["torch"], self.torch_range_of(package)
        is_declared = wanted and not wanted.specifier.contains(torch.version, prereleases=True)
        if package.is_built_from_source:
            mends = [self.rebuild(package, "Build it again, against this torch")]
        elif wanted and is_declared:
            is_newer = wanted.allows_older_than(torch.version)
            versions = f"{'>' if is_newer else '<'}{package.version.public}"
            # A package that is numbered as torch is has its release for this one under that number.
            if wanted.pin == package.version.base_version:
                versions += f",<{torch.version.major}.{torch.version.minor + 1}"
            mends = [self.other_release(package, versions, "Take its release for this torch")]
        else:
            mends = [self._suiting_release(package, f"!={package.version.public}")]
        if wanted and is_declared and not self._tied_to_torch(but=package):
            command = self.install(f"torch{wanted.specifier}", *self._torch_index(package))
            mends.append(Mend("Or go back to the torch that it is for", (command,)))
        return tuple(mends)

    def _tied_to_torch(self, but: Package | None = None) -> list[Package]:
        """Those that another torch could break."""
        others = (p for p in self.environment.gpu_packages if p is not but and p.key != "torch")
        return [package for package in others if package.links_torch]

    def torch_for_gpu(self, cuda: Cuda | None = None) -> tuple[Mend, ...]:
        """For a torch that has no CUDA, or not one for this GPU and driver."""
        torch, version = (
            self.environment.packages["torch"],
            self.environment.packages["torch"].version,
        )
        any_torch = Profile(frozenset(), torch=(TorchRange(SpecifierSet()),))
        line = pypi_torch_for(any_torch, self.machine) if self.machine.platform.is_linux else None
        if line and self.machine.devices:
            cuda = line.cuda
        if not cuda or (self.machine.devices and self.machine.platform.is_linux and not line):
            return (Mend("Take a torch for this GPU and driver from PyTorch's own index"),)
        is_on_index = is_on_pypi(version.public, cuda.major, self.machine.platform)
        has_cuda = self.environment.torch and self.environment.torch.cuda
        if line and self.machine.devices and (not is_on_index or has_cuda):
            floor = f">{version.public}" if is_on_index else f">={line.since}"
            versions = floor + f",<{line.below}" * bool(line.below)
            names = [
                package.name for package in self._tied_to_torch() if self.torch_range_of(package)
            ]
            advice = "Take a torch for this GPU and driver, with the packages that follow it"
            return (Mend(advice, (self.install(f"torch{versions}", *names),)),)
        index = ["--index-url", fill_address(PYTORCH_INDEX, version.public, cuda)]
        # An installer takes 2.10.0+cpu for 2.10.0, so those builds must go first.
        gone = [
            torch,
            *(p for p in self._tied_to_torch() if version.local and self._torch_index(p)),
        ]
        pins = [f"{package.name}=={package.version.public}" for package in gone]
        commands = (self.uninstall(*gone), self.install(*pins, *([] if is_on_index else index)))
        return (Mend("Take the CUDA build of the same torch", commands),)

    def for_this_gpu(self, package: Package, profile: Profile) -> tuple[Mend, ...]:
        """For a package that lacks code for the GPU."""
        gpus = sorted({device.arch for device in self.machine.devices})
        if package.is_built_from_source:
            torchs, cmakes = ";".join(map(str, gpus)), ";".join(gpu.code for gpu in gpus)
            variables = (
                f"TORCH_CUDA_ARCH_LIST={shlex.quote(torchs)} CUDAARCHS={shlex.quote(cmakes)}"
            )
            return (self.rebuild(package, "Build it again, for this GPU", variables),)
        if package.facts.label.names_a_group:
            choose = f"wheelmill doctor {package.name} --index SITE"
            return (Mend(f"Its index has a wheel for each kind of GPU. `{choose}` names yours"),)
        if gpus and all(code.arch.plain < gpus[-1] for code in profile.code):
            return (self.later_release(package),)
        return (self._suiting_release(package, f"<{package.version.public}"),)

    def libraries(self, names: Sequence[str], cuda: Cuda | None) -> Mend | None:
        """Install those of NVIDIA's that are absent, and put all where the loader looks."""
        environment, wanted, folders = self.environment, [], []
        for name in names:
            if copies := environment.copies_of(name):
                folders.append(copies[0].parent)
                continue
            row = cuda_library_named(stem(name))
            if not row or not row.component or not cuda:
                return None
            wheel = row.requirement(cuda)
            # Another release of one that is installed would take away what others need.
            if wheel not in packages_with(name) or wheel in environment.packages:
                return None
            table = load_table()[wheel]
            newest = max(release for release, _ in table.places(name))
            wanted.append(wheel if newest == table.releases[-1] else f"{wheel}<={newest}")
            folders.append(environment.site / row.folder(cuda))
        if not self.machine.platform.is_linux:
            return None
        if not wanted:
            return Mend("Put it where the loader looks", (on_search_path(folders),))
        advice = f"Install NVIDIA's {listing(names, 2)}, and tell the loader where"
        return Mend(advice, (self.install(*dict.fromkeys(wanted)), on_search_path(folders)))


def _source_of(package: Package) -> list[str]:
    """The words by which an installer gets the very same package."""
    origin = package.origin
    url = origin.get("url", "")
    path = url2pathname(urlsplit(url).path)
    if not url or (url.startswith("file:") and not os.path.lexists(path)):
        return [f"{package.name}=={package.version}"]
    if package.is_editable:
        return ["-e", path]
    if commit := origin.get("vcs_info"):
        url = f"{commit.get('vcs')}+{url}@{commit.get('commit_id')}"
    if folder := origin.get("subdirectory"):
        url += f"#subdirectory={folder}"
    return [f"{package.name} @ {url}"]
