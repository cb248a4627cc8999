"""Python environments. Each torch is installed once, and small environments are laid over it."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from wheelmill._base.errors import InputError
from wheelmill._support.machine import Torch
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.uv import platform_options, run_uv
from wheelmill._toolchain.workshop import Workshop


@dataclass(frozen=True)
class Venv:
    folder: Path
    layers: tuple[Path, ...]  # other site-packages folders that it sees, behind its own

    @property
    def python(self) -> Path:
        return self.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

    @property
    def site_packages(self) -> Path:
        pattern = "Lib/site-packages" if sys.platform == "win32" else "lib/python*/site-packages"
        return next(self.folder.glob(pattern))

    def install(self, *arguments: str | Path, what: str, log: Path) -> None:
        """Install into this environment, leaving out whatever the layers hold."""
        excludes = write_excludes(self.folder, self.layers)
        run_uv("pip", "install", "--python", self.python, *excludes, *arguments, what=what, log=log)


def create_venv(folder: Path, python: Path, layers: Sequence[Path], log: Path) -> Venv:
    options = ("--no-project", "--allow-existing", "--python", python)
    run_uv("venv", *options, folder, what="Making an environment", log=log)
    venv = Venv(folder, tuple(layers))
    lines = (f"import site; site.addsitedir({str(layer)!r})\n" for layer in layers)
    (venv.site_packages / "wheelmill-layers.pth").write_text("".join(lines), encoding="utf-8")
    return venv


def write_excludes(folder: Path, layers: Sequence[Path], keep: Collection[str] = ()) -> list[str]:
    """uv's options for leaving out what the layers hold, other than the packages in `keep`."""
    found = distributions(path=list(map(str, layers)))
    names = {canonicalize_name(dist.name) for dist in found if dist.name} - set(keep)
    if not names:
        return []
    path = folder / "provided.txt"
    path.write_text("\n".join(sorted(names)), encoding="utf-8")
    # As a URL, since uv splits this option's value at spaces.
    return ["--excludes", path.as_uri()]


def target_options(python: str, platform: Platform) -> list[str]:
    """uv's options for installing into a folder for an interpreter that it need not run."""
    options = platform_options(platform.cpu, python) if platform.is_linux else []
    return ["--python", sys.executable, *(options or ["--python-version", python])]


def torch_layer(workshop: Workshop, torch: str, python: str, platform: Platform) -> Path:
    """A folder with the whole of that torch and its dependencies."""

    def install(folder: Path) -> None:
        arguments = ("--target", str(folder), *target_options(python, platform), f"torch=={torch}")
        what, log = f"torch {torch} for Python {python}", workshop.cache.new_log(folder.name)
        with workshop.reporter.step(f"Install {what} on {platform}"):
            run_uv("pip", "install", *arguments, what=f"Installing {what}", log=log)

    return workshop.cache.entry("envs", f"torch-{torch}-py{python}-{platform}", install)


def check_torch_cuda(layer: Path, cuda: Cuda) -> None:
    """An extension on torch's unstable ABI must share its CUDA major version."""
    torch = Torch.installed([layer])
    if torch and (not torch.cuda or torch.cuda.major != cuda.major):
        built_for = f"CUDA {torch.cuda}" if torch.cuda else "the CPU only"
        raise InputError(
            f"The index's torch {torch.version} is built for {built_for}, and an extension on the "
            f"unstable ABI must share its CUDA major version, which {cuda} does not. "
            "Choose another CUDA or torch version, or exclude this pair in the matrix."
        )
