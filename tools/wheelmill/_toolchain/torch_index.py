"""Which build of torch a cell or a test uses, and the index that it comes from."""

import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from wheelmill._advice.machine import Torch
from wheelmill._base.addresses import is_address
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest, write_text
from wheelmill._plan.variant import CompiledSetup, CompiledVariant, Setup
from wheelmill._targets.cuda import CPU, Cuda, cuda_label
from wheelmill._targets.platform import Platform
from wheelmill._targets.toolkits import other_minors
from wheelmill._targets.versions import is_nightly
from wheelmill._toolchain import uv
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.uv import Index

_FOUND_FILE = "found.json"


@dataclass(frozen=True)
class TorchBuild:
    """One build of one torch. It has a wheel for each Python and platform."""

    version: str  # as its index has it, such as 2.10.0+cu130
    cuda: Cuda | None
    index: Index

    @property
    def key(self) -> str:
        """For the name of whatever is cached of it, or compiled with it."""
        # A path with a plus in it breaks CMake's regular expressions.
        return "-".join(filter(None, ("torch", self.version.replace("+", "-"), self.index.key)))

    @property
    def requirement(self) -> str:
        return f"torch=={self.version}"

    def install_alone(self, python: str, platform: Platform, to: Path, log: Path | None) -> None:
        """Its own wheel, with none of its dependencies."""
        self.index.install_alone([self.requirement], python, platform, to, log)
        self.check_installed(to)

    def check_installed(self, folder: Path) -> None:
        """It may have been chosen by its label alone."""
        found = Torch.installed([folder])
        if found and self.cuda and not (found.cuda and found.cuda.major == self.cuda.major):
            raise InputError(
                "no-such-torch",
                f"torch {self.version} of {self.index} is not built for CUDA {self.cuda.major}: "
                f"its own files say {found}. Use another index.",
            )


@dataclass(frozen=True)
class TorchWish:
    version: str
    python: str
    platform: Platform
    cuda: Cuda | None = None  # of the wheel that is built or tested with it
    is_pinned: bool = False  # the CUDA majors must agree, as on the unstable ABI
    index: str | None = None  # the matrix's, with its placeholders
    is_for_cpu: bool = False  # the wheel is compiled with no CUDA. Any build serves it
    needs_cuda: bool = False  # of any major. The usual torch has none on Windows, nor always on Arm

    def is_met_by(self, build: TorchBuild) -> bool:
        if not (self.cuda and (self.is_pinned or self.needs_cuda)):
            return True
        return bool(build.cuda and (build.cuda.major == self.cuda.major or not self.is_pinned))


def torch_of(setup: Setup, toolbox: Toolbox) -> TorchBuild:
    """The build that this machine compiles `setup` with, which must name a torch."""
    assert setup.torch
    host, package = Platform.host(), setup.package
    wish = TorchWish(setup.torch, setup.python, host, index=setup.torch_index)
    if not isinstance(setup, CompiledSetup):
        return choose_torch(wish, toolbox)
    # macOS has no torch with CUDA. It only runs the script of such a wheel, to make the sdist.
    cuda = None if host.is_macos else setup.cuda
    is_pinned = isinstance(setup, CompiledVariant) and bool(setup.pinned_torch)
    # Windows has no stubs, so even a package that takes only the headers links with a real torch.
    is_linked = host.is_windows or not package.declared.torch_headers_only
    needs_cuda = package.torch_abi != "none" and is_linked
    wish = replace(wish, cuda=cuda, is_pinned=is_pinned, needs_cuda=needs_cuda)
    return choose_torch(replace(wish, is_for_cpu=not setup.cuda), toolbox)


def choose_torch(wish: TorchWish, toolbox: Toolbox) -> TorchBuild:
    """It installs no torch, so a pair that cannot exist is refused before any compile."""
    # A warm build needs no network, so the indexes that had none are not asked again.
    if (toolbox.cache.area("solved") / _substitute_name(wish, toolbox) / _FOUND_FILE).exists():
        with suppress(uv.NotOnIndexError):
            return _of_other_minor(wish, toolbox)
    reasons: list[str] = []
    indexes = indexes_for(wish, toolbox.settings.torch_index)
    for index in indexes:
        if index != indexes[-1] and index.address in toolbox.unreachable and wish.is_for_cpu:
            continue
        try:
            build = build_on(index, wish, toolbox)
        except uv.NotOnIndexError as error:
            closed = ", or refuses the login" if re.search(r"\b40[13] [A-Z]", str(error)) else ""
            reasons.append(f"{index} has none{closed}")
            continue
        except StepError:
            is_named = wish.index or toolbox.settings.torch_index
            if is_named or not (wish.is_for_cpu and index.address) or index == indexes[-1]:
                raise
            # Nobody asked for this index, and the usual torch builds the CPU wheel too.
            toolbox.unreachable.add(index.address)
            toolbox.reporter.note(f"{index} cannot be reached, so the usual torch is used.")
            continue
        if wish.is_met_by(build):
            if reasons and wish.index and not index.address:
                text = f"torch {wish.version} comes from {index}, since {reasons[0]}."
                toolbox.reporter.note_once(text, text)
            return build
        built_for = f"CUDA {build.cuda}" if build.cuda else "the CPU only"
        reasons.append(f"that of {index} is built for {built_for}")
    if wish.cuda and (wish.is_pinned or wish.needs_cuda or is_nightly(wish.version)):
        with suppress(uv.NotOnIndexError):
            return _of_other_minor(wish, toolbox)
    raise InputError("no-such-torch", _refusal(wish, reasons))


def _substitute_name(wish: TorchWish, toolbox: Toolbox) -> str:
    keys = [index.key for index in indexes_for(wish, toolbox.settings.torch_index)]
    return f"torch-{wish.version}-substitute-{digest(keys, wish)}"


def _of_other_minor(wish: TorchWish, toolbox: Toolbox) -> TorchBuild:
    """PyTorch builds each release for a few CUDA versions, and one of the same major serves."""
    own = wish.cuda
    assert own

    def build_for(cuda: Cuda) -> TorchBuild:
        index = Index.of_torch(wish.version, cuda, toolbox.settings.torch_index or wish.index)
        return build_on(index, replace(wish, cuda=cuda), toolbox)

    def ask(folder: Path) -> None:
        for cuda in other_minors(own):
            with suppress(uv.NotOnIndexError):
                if replace(wish, is_pinned=True).is_met_by(build_for(cuda)):
                    write_text(folder / _FOUND_FILE, json.dumps({"cuda": str(cuda)}))
                    return
        raise uv.NotOnIndexError(f"No index has torch {wish.version} for CUDA {own.major}.")

    folder = toolbox.cache.entry("solved", _substitute_name(wish, toolbox), ask)
    build = build_for(Cuda.parse(json.loads((folder / _FOUND_FILE).read_bytes())["cuda"]))
    text = (
        f"torch {wish.version} has no build for CUDA {own}, so {build.version} from {build.index} "
        "is used. The wheel's users need such a torch too, and get only the GPUs that it supports."
    )
    toolbox.reporter.note_once(text, text)
    return build


def indexes_for(wish: TorchWish, mirror: str | None) -> list[Index]:
    """In the order in which they are asked. A local setting moves an index, but not up or down."""
    own = Index.of_torch(wish.version, wish.cuda, mirror or wish.index)
    if is_nightly(wish.version):
        return [own]
    if wish.is_for_cpu:
        return [own, Index()]
    if not wish.is_pinned:
        return [Index(), own] if wish.index or (wish.cuda and wish.needs_cuda) else [Index()]
    return [own, Index()] if wish.index else [Index(), own]


def _refusal(wish: TorchWish, reasons: Sequence[str]) -> str:
    wanted, rule = f"torch {wish.version} for Python {wish.python} on {wish.platform}", ""
    if wish.is_pinned and wish.cuda:
        wanted += f" with CUDA {wish.cuda.major}"
        rule = f"An extension on the unstable ABI for CUDA {wish.cuda} must share torch's major. "
    elif wish.needs_cuda and wish.cuda:
        wanted += " with CUDA"
        rule = "An extension with kernels needs torch's CUDA libraries. "
    return (
        f"There is no {wanted}: {', and '.join(reasons)}. {rule}"
        "Choose other versions, or exclude this pair in the matrix. If another index has it, "
        "give that as torch.index in the matrix, or as WHEELMILL_TORCH_INDEX."
    )


def build_on(index: Index, wish: TorchWish, toolbox: Toolbox) -> TorchBuild:
    """A published wheel never changes, so the answer is kept, and a warm build needs no network."""
    python, platform = wish.python, wish.platform
    index = replace(index, find_python=toolbox.python)

    def ask(folder: Path) -> None:
        try:
            (package,) = _find_torch(index, wish)
        except uv.NotOnIndexError:
            raise
        except StepError as error:
            advice = "Check the network" + (
                ", or set WHEELMILL_TORCH_INDEX to a mirror." if index.address else "."
            )
            raise StepError(f"Cannot ask {index} for torch. {error}\n{advice}") from None
        torch = Torch.named(Version(package["version"]))
        if not torch.cuda and not torch.lacks_cuda:
            torch = _read_build(index, package, wish, toolbox)
        found = {"version": package["version"], "cuda": torch.cuda and str(torch.cuda)}
        write_text(folder / _FOUND_FILE, json.dumps(found))

    label = (CPU if wish.is_for_cpu else wish.cuda) if index.address else None
    name = f"torch-{wish.version}-{digest(index.key, label, python, platform)}"
    found = json.loads((toolbox.cache.entry("solved", name, ask) / _FOUND_FILE).read_bytes())
    return TorchBuild(found["version"], found["cuda"] and Cuda.parse(found["cuda"]), index)


def _find_torch(index: Index, wish: TorchWish) -> list[dict[str, Any]]:
    """One index may hold the builds for several CUDA versions, of which uv would take the last."""
    requirement = f"torch=={wish.version}"
    if index.address and (wish.cuda or wish.is_for_cpu):
        with suppress(uv.NotOnIndexError):
            return index.find(f"{requirement}+{cuda_label(wish.cuda)}", wish.python, wish.platform)
    return index.find(requirement, wish.python, wish.platform)


def _read_build(index: Index, package: dict[str, Any], wish: TorchWish, toolbox: Toolbox) -> Torch:
    """For a version with no label. One small file of the wheel says which CUDA it has."""
    from wheelmill._base.http import read_remote_folder

    version, url = Version(package["version"]), package["wheels"][0].get("url", "")
    if is_address(url) and not index.login:
        # Only uv knows the login of a private index, so where this fails, it fetches the wheel.
        with suppress(StepError):
            files = read_remote_folder(url, "torch/version.py", toolbox.reporter)
            return Torch.described(version, files.get("", b"").decode())
    with tempfile.TemporaryDirectory(dir=toolbox.cache.root) as folder:
        index.install_alone([f"torch=={version}"], wish.python, wish.platform, Path(folder), None)
        return Torch.installed([folder]) or Torch.named(version)
