"""Build on Windows, with the CUDA toolkit and the MSVC that are installed there."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from wheelmill._base.environment import FOR_WINDOWS_BUILDS
from wheelmill._base.errors import InputError
from wheelmill._base.files import EPOCH
from wheelmill._base.process import run
from wheelmill._base.relay import without_logins
from wheelmill._build.compile.backend import Backend
from wheelmill._build.compile.compilers import target_env
from wheelmill._build.compile.parallelism import jobs_env
from wheelmill._build.engines import cibw, msvc
from wheelmill._build.engines.protocol import Compiled
from wheelmill._payloads import name_source
from wheelmill._plan.variant import CudaVariant, Variant
from wheelmill._targets.cuda import Cuda
from wheelmill._toolchain import needs
from wheelmill._toolchain.envs import torch_layer
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.torch_index import torch_of
from wheelmill._toolchain.uv import requirements_text
from wheelmill._toolchain.workshop import Workshop

OPTIONS = {"before-build": "python -m pip install --require-hashes --no-deps -r locked.txt"}


class WindowsEngine:
    def __init__(self, variant: CudaVariant, workshop: Workshop) -> None:
        self._variant, self._workshop, self.name = variant, workshop, cibw.engine_name()
        if variant.package.declared.toolchain:
            raise InputError(
                f"{variant.name} asks for toolchain packages, which install on Linux "
                "only. Exclude its Windows wheels in the matrix."
            )
        self._nvcc = find_toolkit(variant.cuda, os.environ)
        self._toolset = msvc.choose_toolset(variant.cuda, self._nvcc, os.environ)
        version = self._toolset.version if self._toolset else os.environ.get("VCTOOLSVERSION")
        self.name += f"-msvc-{version}"
        if variant.torch:
            self.name += f"-{torch_of(variant, workshop).key}"

    def inputs(self) -> tuple[Pin, ...]:
        return self._workshop.pins.of(needs.build_requirements(self._variant.package))

    def prepare(self) -> None:
        cibw.note_ignored_variables(self._workshop.reporter)
        self._workshop.reporter.note("sccache is off: it comes with the Linux toolchains only.")
        if toolset := self._toolset:
            self._workshop.reporter.note_once(
                toolset, f"Using MSVC {toolset.version} of {toolset.studio}."
            )
        self._torch()

    def compile(self, backend: Backend) -> Compiled:
        torch, work = self._torch(), backend.work
        (work / "locked.txt").write_text(requirements_text(self.inputs()), encoding="utf-8")
        prompt = self._toolset.variables(os.environ) if self._toolset else {}
        ours = build_env(self._variant, work, self._nvcc, torch, prompt) | jobs_env(backend)
        ours |= backend.extra_env
        # cibuildwheel runs pip and the project's build in one environment.
        with without_logins(backend.with_package_env(ours)) as env:
            wheel = cibw.build_wheel(backend, "win_amd64", OPTIONS, env, backend.show_progress)
        return Compiled(wheel, torch=torch)

    def _torch(self) -> Path | None:
        """Even the stable ABI takes a whole torch here, for its import libraries."""
        variant = self._variant
        if not variant.torch:
            return None
        torch = torch_of(variant, self._workshop)
        return torch_layer(self._workshop, torch, variant.python, variant.platform)


def find_toolkit(cuda: Cuda, env: Mapping[str, str]) -> Path:
    """The nvcc of that CUDA version. NVIDIA's installer sets a variable for each."""
    own_variable = f"CUDA_PATH_V{cuda.major}_{cuda.minor}"
    others = ""
    for name in (own_variable, "CUDA_PATH"):
        if env.get(name) and (nvcc := shutil.which("nvcc", path=Path(env[name], "bin"))):
            found = re.search(r"release ([\d.]+),", run([nvcc, "--version"], what="Asking nvcc"))
            if found and found[1] == str(cuda):
                return Path(nvcc)
            others += f" {name} has CUDA {found[1] if found else 'of an unknown version'}."
    raise InputError(
        f"No CUDA {cuda} toolkit was found.{others} Install it, or point {own_variable} at it."
    )


def build_env(
    variant: Variant, work: Path, nvcc: Path, torch: Path | None, prompt: Mapping[str, str]
) -> dict[str, str]:
    env = cibw.cibw_env(FOR_WINDOWS_BUILDS) | variant.package.declared.passed_env() | dict(prompt)
    launcher = (Path(sys.executable), "-I", Path(name_source.__file__), work / "src")
    env |= {
        "PATH": os.pathsep.join([str(nvcc.parent), env.get("PATH", "")]),
        "CUDACXX": str(nvcc),
        "CUDA_HOME": str(nvcc.parents[1]),
        "CUDA_PATH": str(nvcc.parents[1]),
        **target_env(variant.targets),
        "CMAKE_CUDA_COMPILER_LAUNCHER": ";".join(map(str, launcher)).replace("\\", "/"),
        "DISTUTILS_USE_SDK": "1",
        "SOURCE_DATE_EPOCH": str(EPOCH),
    }
    if torch:
        env |= {"PYTHONPATH": str(torch), "TORCH_INSTALL_PREFIX": str(torch / "torch")}
    return env
