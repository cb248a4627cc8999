"""Build a Linux wheel with a pinned toolchain from conda-forge."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from wheelmill._base.errors import InputError
from wheelmill._base.reporter import Progress, Reporter
from wheelmill._build import sccache
from wheelmill._build.archives import unpack_sdist
from wheelmill._build.backend import Backend, prepare_backend, work_folder
from wheelmill._build.cmake_probes import shared_probes
from wheelmill._build.compilers import compiler_env
from wheelmill._build.engines.protocol import Compiled
from wheelmill._build.parallelism import jobs_env
from wheelmill._build.sccache import CacheCounts
from wheelmill._plan.variant import CudaVariant
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import needs
from wheelmill._toolchain.envs import check_torch_cuda
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.workshop import Toolchain, Workshop, linux_host

# torch's CUDA headers include these libraries' headers, which come with torch's own dependencies.
_TORCH_CUDA_HEADERS = ("cublas", "cusparse", "cusolver", "curand", "cufft", "cu13")


@dataclass(frozen=True)
class Compilation:
    """A work folder that is ready, and all that it takes to run the backend in it."""

    variant: CudaVariant
    backend: Backend
    work: Path
    env: Mapping[str, str]
    sccache: Path | None
    log: Path
    progress: Progress


class Runner(Protocol):
    """Where a compilation runs: on this machine, or in a container."""

    name: str

    def prepare(self, reporter: Reporter) -> None: ...

    def run(self, job: Compilation) -> tuple[Path, CacheCounts | None]: ...


class HostRunner:
    name = "native"

    def prepare(self, reporter: Reporter) -> None:
        pass

    def run(self, job: Compilation) -> tuple[Path, CacheCounts | None]:
        backend, workshop = job.backend, job.backend.workshop
        if not job.sccache:
            return backend.build("wheel", job.work, job.env, job.log, job.progress), None
        store, base_env = workshop.sccache_store(job.variant.name), backend.base_env(job.work)
        with sccache.serve(job.sccache, base_env, store, workshop.reporter) as server:
            env = {**job.env, **server.client_env}
            return backend.build("wheel", job.work, env, job.log, job.progress), server.counts()


@dataclass
class LinuxEngine:
    variant: CudaVariant
    workshop: Workshop
    runner: Runner
    # Shared by the engines of one build, so that wheels of a cell ask their backend only once.
    first_backends: dict[object, Backend]

    def __post_init__(self) -> None:
        self.name = self.runner.name
        _check_cache_path(self.workshop.cache.root)

    def inputs(self) -> tuple[Pin, ...]:
        wanted = needs.of_variant(self.variant, linux_host())
        return tuple(pin for need in wanted for pin in self.workshop.pins.of(need))

    def prepare(self) -> None:
        self.runner.prepare(self.workshop.reporter)
        backend = prepare_backend(self.variant, self.workshop)
        backend.venv()
        self._torch_env(backend, self._toolchain())
        if reason := self._why_no_sccache():
            self.workshop.reporter.note(f"sccache is off: {reason}.")

    def compile(self, sdist: Path, output: Path, log: Path, progress: Progress) -> Compiled:
        variant, workshop, toolchain = self.variant, self.workshop, self._toolchain()
        cell = (sdist, toolchain, variant.python, variant.torch)
        first = self.first_backends.setdefault(cell, prepare_backend(variant, workshop))
        backend = replace(first, setup=variant)
        cacher = None if self._why_no_sccache() else toolchain.prefix / "bin/sccache"
        with work_folder(workshop, variant.name) as work:
            unpack_sdist(sdist, work / "src")
            env = compiler_env(
                toolchain,
                variant.targets,
                work=work,
                cache=workshop.cache.root,
                python=backend.python,
                sccache=cacher,
            )
            env |= jobs_env(workshop, variant, progress) | self._torch_env(backend, toolchain)
            job = Compilation(variant, backend, work, env, cacher, log, progress)
            with shared_probes((sdist, toolchain, variant.python), work / "build"):
                wheel, counts = self.runner.run(job)
            moved = Path(shutil.move(wheel, output))
        return Compiled(moved, toolchain.library_folders, backend.torch, counts)

    def _toolchain(self) -> Toolchain:
        variant, extras = self.variant, self.variant.package.toolchain
        return self.workshop.toolchain(variant.cuda, variant.platform, variant.glibc, extras)

    def _why_no_sccache(self) -> str | None:
        if not self.workshop.settings.use_sccache:
            return "WHEELMILL_SCCACHE says so"
        if not BUILD_TOOLKITS[self.variant.cuda].suits_sccache:
            return f"it is reported to break with CUDA {self.variant.cuda}"
        return None

    def _torch_env(self, backend: Backend, toolchain: Toolchain) -> dict[str, str]:
        variant = self.variant
        if not variant.torch:
            return {}
        if not backend.torch:
            return {"TORCH_INSTALL_PREFIX": str(self.workshop.torch_sdk(variant.torch, toolchain))}
        if variant.pinned_torch:
            check_torch_cuda(backend.torch, variant.cuda)
        folders = (backend.torch / "nvidia" / name / "include" for name in _TORCH_CUDA_HEADERS)
        headers = [toolchain.cuda_target_dir / "include", *filter(Path.is_dir, folders)]
        return {
            "TORCH_INSTALL_PREFIX": str(backend.torch / "torch"),
            "CPLUS_INCLUDE_PATH": ":".join(map(str, headers)),
        }


def _check_cache_path(cache: Path) -> None:
    if found := re.search(r"[^\w./+@~-]", str(cache), re.ASCII):
        raise InputError(
            f"The cache's path, {cache}, holds {found[0]!r}, and nvcc's and GCC's options cannot. "
            "Set WHEELMILL_CACHE_DIR to a path of letters, digits and ./_-. "
            "The project itself may be anywhere."
        )
