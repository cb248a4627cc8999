"""Python environments. Each torch is installed once, and small environments are laid over it."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from wheelmill._base.files import digest
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.needs import Need
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_index import TorchBuild
from wheelmill._toolchain.uv import (
    Index,
    NotOnIndexError,
    requirements_text,
    run_uv,
    target_options,
)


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
    # In ASCII, since Python before 3.13 reads the file in the locale's encoding.
    lines = (f"import site; site.addsitedir({str(layer)!a})\n" for layer in layers)
    (venv.site_packages / "wheelmill-layers.pth").write_text("".join(lines), encoding="utf-8")
    return venv


def locked_venv(
    toolbox: Toolbox, need: Need, version: str, torch: Path | None, more: Sequence[str] = ()
) -> Venv:
    """What the lock pins for `need`, and `more`, over the torch in that folder."""
    pins, python = toolbox.pins.of(need), toolbox.python(version)
    layers, what = (torch,) if torch else (), "Installing the build requirements"

    def fill(folder: Path) -> None:
        log, locked = toolbox.cache.new_log(folder.name), folder / "locked.txt"
        venv = create_venv(folder, python, layers, log)
        locked.write_text(requirements_text(pins), encoding="utf-8")
        # With no layers: a locked version must win over the one that came with torch.
        Venv(folder, ()).install("--require-hashes", "--no-deps", "-r", locked, what=what, log=log)
        if more:
            venv.install(*more, what=what, log=log)

    name = f"build-{digest(python, pins, layers, list(more))}"
    return Venv(toolbox.cache.entry("envs", name, fill), layers)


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


def torch_layer(toolbox: Toolbox, torch: TorchBuild, python: str, platform: Platform) -> Path:
    """A folder with the whole of that torch and its dependencies."""

    def install(folder: Path) -> None:
        what = f"torch {torch.version} for Python {python}"
        log = toolbox.cache.new_log(folder.name)
        with toolbox.reporter.step(f"Install {what} on {platform}"):
            wanted = [torch.requirement]
            if torch.index.address:
                wanted = _install_from_own_index(torch, python, platform, folder, log)
            listed = folder / "wanted.txt"
            listed.write_text("\n".join(wanted), encoding="utf-8")
            options = target_options(python, platform, toolbox.python)
            options += write_excludes(folder, [folder])
            arguments = ("--target", str(folder), *options, "-r", str(listed))
            run_uv("pip", "install", *arguments, what=f"Installing {what}", log=log)
        torch.check_installed(folder)

    return toolbox.cache.entry("envs", f"{torch.key}-py{python}-{platform}", install)


def _install_from_own_index(
    torch: TorchBuild, python: str, platform: Platform, folder: Path, log: Path
) -> list[str]:
    """Install torch, and what the usual index lacks. Returns the rest of their requirements."""

    def is_lacking(requirement: str) -> bool:
        try:
            Index(find_python=torch.index.find_python).find(requirement, python, platform)
        except NotOnIndexError:
            return True
        return False

    required: list[str] = []
    lacking = [torch.requirement]
    while lacking:
        torch.index.install_alone(lacking, python, platform, folder, log)
        asked = {text for dist in distributions(path=[str(folder)]) for text in dist.requires or ()}
        new = sorted(asked.difference(required))
        required += new
        lacking = list(filter(is_lacking, new))
    return required
