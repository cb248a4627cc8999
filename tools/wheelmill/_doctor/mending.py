"""A fault in the user's words, and the commands that mend it in their environment."""

import os
import shlex
import sys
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
from wheelmill._wheel.readers.members import printable
from wheelmill._wheel.requirements import TorchRange, is_well_known, names_torch, requirement_for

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
    if sys.platform == "win32":
        value = "$null" if change.value is None else "'" + change.value.replace("'", "''") + "'"
        command = f"$env:{change.variable} = {value}"
        return Mend("Change it wherever it is set, and in this PowerShell", (command,))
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
        self._searches: dict[tuple[Package, str], Search] = {}
        packages = environment.packages
        by_uv = sum(package.installer == "uv" for package in packages.values())
        self._has_uv = "pip" not in packages or 2 * by_uv > len(packages)

    def install(self, *words: str) -> str:
        return self._command("install", words)

    def add(self, *words: str) -> str:
        """Or else the installer may replace torch, to suit the newest release of what is added."""
        torch = self.environment.packages.get("torch")
        pin = [f"torch=={torch.version}", *self._torch_index(torch)] if torch else []
        return self.install(*words, *pin)

    def module(self, name: str) -> Mend:
        if is_well_known(name):
            return Mend("Install it", (self.add(requirement_for(name)),))
        return Mend(f"Install the package that has the module {name}")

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
        source, folder = _source_of(package), _local_path(package)
        if not package.origin:
            source = ["--no-binary", package.name, f"{package.name}=={package.version.public}"]
        elif folder and not folder.exists() and package.is_built_from_source:
            # The index may have somebody else's project under that name.
            return Mend(f"{advice}. Its source was at {printable(str(folder))}, which is gone")
        command = self.install(*_AGAIN, _UNCACHED, "--no-build-isolation", *source)
        commands = [f"{variables} {command}".strip()]
        # setuptools would take what it compiled last time.
        old = [*folder.glob("build/temp.*"), *folder.glob("build/lib.*")] if folder else []
        if old:
            commands.insert(0, " ".join(map(quoted, ["rm", "-r", *sorted(map(str, old))])))
        return Mend(advice, tuple(commands))

    def other_release(self, package: Package, versions: str, advice: str) -> Mend:
        """The installer chooses among `versions`, and may not move torch."""
        if package.origin:
            advice += " (from your index, though the installed one came from a file)"
        return Mend(advice, (self.add("--only-binary", package.name, package.name + versions),))

    def _suiting_release(self, package: Package, versions: str) -> Mend:
        """A command only for one that was read, since the newest may fail as this one does."""
        environment = self.environment
        install: list[str | Path] = [environment.python, "-I", "-m", "pip", "install"]
        if self._has_uv:
            install = [find_uv_bin(), "pip", "install", "--python", environment.python]
        if self._may_search and (package, versions) not in self._searches:
            found = search_releases(package, versions, install, environment, self.machine)
            self._searches[package, versions] = found
        search = self._searches.get((package, versions), Search(None, ()))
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

    def _torch_range_of(self, package: Package) -> TorchRange | None:
        asked = filter(names_torch, self.environment.requirements_of(package))
        return next((TorchRange(each.specifier) for each in asked if each.specifier), None)

    def unmet_torch_range(self, package: Package) -> TorchRange | None:
        """The torch that it asks for, where another is installed."""
        torch, wanted = self.environment.packages.get("torch"), self._torch_range_of(package)
        if torch and wanted and not wanted.specifier.contains(torch.version, prereleases=True):
            return wanted
        return None

    def for_this_torch(self, package: Package) -> tuple[Mend, ...]:
        """For a package that was built for another torch."""
        torch, wanted = self.environment.packages["torch"], self.unmet_torch_range(package)
        if package.is_built_from_source:
            mends = [self.rebuild(package, "Build it again, against this torch")]
        elif wanted:
            is_newer = wanted.allows_older_than(torch.version)
            versions = f"{'>' if is_newer else '<'}{package.version.public}"
            if self._is_numbered_as_torch(package):
                versions += f",<{torch.version.major}.{torch.version.minor + 1}"
            mends = [self.other_release(package, versions, "Take its release for this torch")]
        else:
            mends = [self._suiting_release(package, f"!={package.version.public}")]
        if wanted and not self._tied_to_torch(but=package):
            command = self.install(f"torch{wanted.specifier}", *self._torch_index(package))
            mends.append(Mend("Or go back to the torch that it is for", (command,)))
        return tuple(mends)

    def _is_numbered_as_torch(self, package: Package) -> bool:
        """Then its release for a torch has that number, though later ones may accept any torch."""
        wanted = self._torch_range_of(package)
        return bool(wanted and wanted.pin == package.version.base_version)

    def _tied_to_torch(self, but: Package | None = None) -> list[Package]:
        """Those that another torch could break."""
        others = (p for p in self.environment.gpu_packages if p is not but and p.key != "torch")
        return [package for package in others if package.links_torch]

    def torch_for_gpu(self, cuda: Cuda | None = None) -> tuple[Mend, ...]:
        """For a torch that has no CUDA, or not one for this GPU and driver."""
        torch, build = self.environment.packages["torch"], self.environment.torch
        machine, version = self.machine, torch.version
        elsewhere = "Take a torch for this GPU and driver from PyTorch's own index"
        if machine.devices and machine.platform.is_linux:
            any_torch = Profile(frozenset(), torch=(TorchRange(SpecifierSet()),))
            if not (line := pypi_torch_for(any_torch, machine)):
                return (Mend(elsewhere),)
            cuda, versions = line.cuda, line.versions_for(device.arch for device in machine.devices)
            is_among = versions.contains(version.public)
            is_pypis = not version.local and build and build.cuda and build.cuda.major == cuda.major
            if versions.to_range().is_empty or (is_among and is_pypis):
                return (Mend(elsewhere),)
            if not is_among:
                tied = (
                    p for p in self._tied_to_torch() if self._torch_range_of(p) and not p.origin
                )
                names = (p.name + str(versions) * self._is_numbered_as_torch(p) for p in tied)
                advice = "Take a torch for this GPU and driver, with the packages that follow it"
                return (Mend(advice, (self.install(f"torch{versions}", *names),)),)
        if not cuda:
            return (Mend(elsewhere),)
        is_on_index = is_on_pypi(version.public, cuda.major, machine.platform)
        index = ["--index-url", fill_address(PYTORCH_INDEX, version.public, cuda)]
        # An installer takes 2.10.0+cpu for 2.10.0, so those builds must go first.
        gone = [
            torch,
            *(p for p in self._tied_to_torch() if version.local and self._torch_index(p)),
        ]
        pins = [f"{package.name}=={package.version.public}" for package in gone]
        commands = (self.uninstall(*gone), self.install(*pins, *([] if is_on_index else index)))
        return (Mend(f"Take the same torch's build for CUDA {cuda.major}", commands),)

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


def _local_path(package: Package) -> Path | None:
    """Of the file or folder that it was installed from."""
    url = urlsplit(package.origin.get("url", ""))
    return Path(url2pathname(url.path)) if url.scheme == "file" else None


def _source_of(package: Package) -> list[str]:
    """The words by which an installer gets the very same package."""
    origin, path = package.origin, _local_path(package)
    if not origin or (path and not path.exists()):
        return [f"{package.name}=={package.version}"]
    if package.is_editable:
        return ["-e", str(path)]
    url = origin["url"]
    if commit := origin.get("vcs_info"):
        url = f"{commit.get('vcs')}+{url}@{commit.get('commit_id')}"
    if folder := origin.get("subdirectory"):
        url += f"#subdirectory={folder}"
    return [f"{package.name} @ {url}"]
