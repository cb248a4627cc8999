"""What a Windows machine has of its own: MSVC, and perhaps a CUDA toolkit."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.process import capture, run, spawn
from wheelmill._targets.cuda import Cuda

_VSWHERE = "Microsoft Visual Studio/Installer/vswhere.exe"
_CHECK = re.compile(r"^#if _MSC_VER < (\d+) \|\| _MSC_VER >= (\d+)", re.MULTILINE)
_TOOLSET = re.compile(r"14\.\d+\.\d+")
_MSC_VER_OF_14_0 = 1900


def installed_toolkit(cuda: Cuda, env: Mapping[str, str]) -> Path | None:
    """That of this CUDA version. NVIDIA's installer sets a variable for each."""
    for folder in filter(None, map(env.get, (cuda_variable(cuda), "CUDA_PATH"))):
        nvcc = shutil.which("nvcc", path=Path(folder, "bin"))
        if nvcc and f"release {cuda}," in run([nvcc, "--version"], what="Asking nvcc"):
            return Path(folder)
    return None


def cuda_variable(cuda: Cuda) -> str:
    return f"CUDA_PATH_V{cuda.major}_{cuda.minor}"


@dataclass(frozen=True, order=True)
class Toolset:
    version: Version  # like 14.44.35207. One Visual Studio can hold several
    studio: Path

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Those that its x64 Native Tools Command Prompt changes."""
        # From its own folder, since cmd would split a path at its spaces.
        script = (r".\vcvarsall.bat", "x64", f"-vcvars_ver={self.version}")
        # With /u it writes UTF-16, and not in a code page that may lack a folder's letters.
        command = ["cmd", "/d", "/u", "/c", *script, ">nul", "&&", "set"]
        folder = self.studio / "VC/Auxiliary/Build"
        with spawn(command, what=f"Setting up MSVC {self.version}", env=env, cwd=folder) as prompt:
            said = prompt.communicate()[0].decode("utf-16-le", "replace")
        lines = re.finditer(r"^([\w()]+)=(.*?)\r?$", said, re.MULTILINE)
        found = {line[1].upper(): line[2] for line in lines}
        if found.get("VCTOOLSVERSION") != str(self.version):
            raise StepError(f"{self.studio} did not set up MSVC {self.version}. Repair it.")
        return {name: value for name, value in found.items() if env.get(name) != value}


def choose_toolset(
    cuda: Cuda | None, toolkit: Path | None, env: Mapping[str, str]
) -> Toolset | None:
    """None in a developer prompt, whose MSVC is the user's choice."""
    minors = _accepted_minors(toolkit)
    taken = f"CUDA {cuda} takes MSVC 14.{minors[0]} to 14.{minors[-1]}"
    taken = taken if cuda else "The CPU wheel needs MSVC"
    if shutil.which("cl", path=env.get("PATH")):
        version = env.get("VCTOOLSVERSION", "")
        if _TOOLSET.fullmatch(version) and Version(version).minor not in minors:
            raise InputError(
                "no-toolchain",
                f"{taken}, but this prompt has {version}. Run this from an ordinary prompt, "
                "where wheelmill chooses among those that are installed.",
            )
        if (cpu := env.get("VSCMD_ARG_TGT_ARCH", "x64")) != "x64":
            raise InputError(
                "no-toolchain",
                f"This prompt's MSVC compiles for {cpu}. Run this from an ordinary prompt, or from "
                "an x64 Native Tools Command Prompt.",
            )
        return None
    installed = sorted(_installed_toolsets(env))
    if fitting := [toolset for toolset in installed if toolset.version.minor in minors]:
        return fitting[-1]
    found = f"only {listing(t.version for t in installed)}" if installed else "none"
    raise InputError(
        "no-toolchain",
        f"{taken}, and {found} was found. Add such C++ build tools in the Visual Studio Installer.",
    )


def _accepted_minors(toolkit: Path | None) -> range:
    """From the toolkit's own check. Where that cannot be read, the compile will tell."""
    header = toolkit and toolkit / "include/crt/host_config.h"
    text = header.read_text("utf-8", "replace") if header and header.is_file() else ""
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
