"""Choose an MSVC that the CUDA toolkit takes. The newest that is installed is often too new."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.process import capture, run
from wheelmill._targets.cuda import Cuda

_VSWHERE = "Microsoft Visual Studio/Installer/vswhere.exe"
_CHECK = re.compile(r"^#if _MSC_VER < (\d+) \|\| _MSC_VER >= (\d+)", re.MULTILINE)
_TOOLSET = re.compile(r"14\.\d+\.\d+")
_MSC_VER_OF_14_0 = 1900


@dataclass(frozen=True, order=True)
class Toolset:
    version: Version  # like 14.44.35207. One Visual Studio can hold several
    studio: Path

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Those that its x64 Native Tools Command Prompt changes."""
        # From its own folder, since cmd would split a path at its spaces.
        script = (r".\vcvarsall.bat", "x64", f"-vcvars_ver={self.version}")
        said = run(
            ["cmd", "/d", "/c", "chcp", "65001", "&&", *script, "&&", "set"],
            what=f"Setting up MSVC {self.version}",
            env=env,
            cwd=self.studio / "VC/Auxiliary/Build",
        )
        lines = re.finditer(r"^([\w()]+)=(.*?)\r?$", said, re.MULTILINE)
        found = {line[1].upper(): line[2] for line in lines}
        if found.get("VCTOOLSVERSION") != str(self.version):
            raise StepError(f"{self.studio} did not set up MSVC {self.version}. Repair it.")
        return {name: value for name, value in found.items() if env.get(name) != value}


def choose_toolset(cuda: Cuda, nvcc: Path, env: Mapping[str, str]) -> Toolset | None:
    """None in a developer prompt, whose MSVC is the user's choice."""
    minors = _accepted_minors(nvcc)
    taken = f"CUDA {cuda} takes MSVC 14.{minors[0]} to 14.{minors[-1]}"
    if shutil.which("cl", path=env.get("PATH")):
        version = env.get("VCTOOLSVERSION", "")
        if _TOOLSET.fullmatch(version) and Version(version).minor not in minors:
            raise InputError(
                f"{taken}, but this prompt has {version}. Run this from an ordinary prompt, "
                "where wheelmill chooses among those that are installed."
            )
        return None
    installed = sorted(_installed_toolsets(env))
    if fitting := [toolset for toolset in installed if toolset.version.minor in minors]:
        return fitting[-1]
    found = f"only {listing(t.version for t in installed)}" if installed else "none"
    raise InputError(
        f"{taken}, and {found} was found. Add such C++ build tools in the Visual Studio Installer."
    )


def _accepted_minors(nvcc: Path) -> range:
    """From the toolkit's own check. Where that cannot be read, the compile will tell."""
    header = nvcc.parents[1] / "include/crt/host_config.h"
    text = header.read_text(encoding="utf-8", errors="replace") if header.is_file() else ""
    if not (check := _CHECK.search(text)):
        return range(100)
    return range(int(check[1]) - _MSC_VER_OF_14_0, int(check[2]) - _MSC_VER_OF_14_0)


def _installed_toolsets(env: Mapping[str, str]) -> Iterator[Toolset]:
    vswhere = Path(env.get("PROGRAMFILES(X86)", ""), _VSWHERE)
    if not vswhere.is_file():
        return
    asked = capture([vswhere, "-products", "*", "-utf8", "-property", "installationPath"])
    for studio in map(Path, os.fsdecode(asked.stdout).splitlines()):
        for compiler in studio.glob("VC/Tools/MSVC/*/bin/Hostx64/x64/cl.exe"):
            if _TOOLSET.fullmatch(version := compiler.parents[3].name):
                yield Toolset(Version(version), studio)
