"""The native engine: a pinned toolchain from conda-forge, with no container."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.reporter import Progress
from wheelmill._build import parallelism, sccache
from wheelmill._build.archives import unpack_sdist
from wheelmill._build.backend import Backend, prepare_backend, work_folder
from wheelmill._build.cmake_probes import shared_probes
from wheelmill._build.compilers import compiler_env
from wheelmill._build.engines.protocol import Compiled
from wheelmill._plan.variant import Variant
from wheelmill._targets.platform import host_platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.workshop import Toolchain, Workshop, linux_host

# torch's CUDA headers include these libraries' headers, which come with torch's own dependencies.
_TORCH_CUDA_HEADERS = ("cublas", "cusparse", "cusolver", "curand", "cufft", "cu13")


class NativeEngine:
    name = "native"

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._first_backends: dict[object, Backend] = {}

    def inputs(self, variant: Variant) -> tuple[Pin, ...]:
        wanted = [needs.build_requirements(variant.package)]
        if variant.platform:
            _check_platform(variant)
            _check_cache_path(self._workshop.cache.root)
            wanted = needs.of_variant(variant, linux_host())
        return tuple(pin for need in wanted for pin in self._workshop.pins.of(need))

    def prepare(self, variant: Variant) -> None:
        backend = prepare_backend(variant, self._workshop)
        backend.venv()
        if variant.cuda:
            self._torch_env(backend, self._toolchain(variant))
            if reason := self._why_no_sccache(variant.cuda):
                self._workshop.reporter.note(f"sccache is off: {reason}.")

    def compile(
        self, variant: Variant, sdist: Path, output: Path, log: Path, progress: Progress
    ) -> Compiled:
        workshop = self._workshop
        backend = prepare_backend(variant, workshop)
        with work_folder(workshop, variant.package.name) as work:
            unpack_sdist(sdist, work / "src")
            if not variant.cuda:
                return Compiled(_move(backend.build("wheel", work, {}, log, progress), output))
            toolchain = self._toolchain(variant)
            cell = (sdist, toolchain, variant.python, variant.torch)
            backend = replace(self._first_backends.setdefault(cell, backend), variant=variant)
            cacher = (
                None if self._why_no_sccache(variant.cuda) else toolchain.prefix / "bin/sccache"
            )
            env = compiler_env(
                toolchain,
                variant.targets,
                work=work,
                cache=workshop.cache.root,
                python=backend.python,
                sccache=cacher,
            )
            env |= jobs_env(workshop, variant, progress) | self._torch_env(backend, toolchain)
            with shared_probes((sdist, toolchain, variant.python), work / "build"):
                wheel, counts = self._run_backend(backend, work, env, cacher, log, progress)
            return Compiled(_move(wheel, output), toolchain.library_folders, backend.torch, counts)

    def _run_backend(
        self,
        backend: Backend,
        work: Path,
        env: dict[str, str],
        cacher: Path | None,
        log: Path,
        progress: Progress,
    ) -> tuple[Path, sccache.CacheCounts | None]:
        """The container engine does this step alone in another way."""
        if not cacher:
            return backend.build("wheel", work, env, log, progress), None
        store = self._sccache_store(backend.variant.package.name)
        with sccache.serve(
            cacher, backend.base_env(work), store, self._workshop.reporter
        ) as server:
            wheel = backend.build("wheel", work, {**env, **server.client_env}, log, progress)
            return wheel, server.counts()

    def _toolchain(self, variant: Variant) -> Toolchain:
        assert variant.cuda and variant.platform
        extras = variant.package.toolchain
        return self._workshop.toolchain(variant.cuda, variant.platform, variant.glibc, extras)

    def _why_no_sccache(self, cuda: str) -> str | None:
        if not self._workshop.settings.use_sccache:
            return "WHEELMILL_SCCACHE says so"
        return sccache.why_unusable(cuda)

    def _sccache_store(self, folder: str) -> dict[str, str]:
        store = dict(self._workshop.settings.sccache_env)
        # A folder serves one server at a time, and only a package's own builds take turns.
        root = Path(store.get("SCCACHE_DIR", self._workshop.cache.area("sccache")))
        store["SCCACHE_DIR"] = str(root / folder)
        return store

    def _torch_env(self, backend: Backend, toolchain: Toolchain) -> dict[str, str]:
        variant = backend.variant
        if not variant.torch:
            return {}
        if not backend.torch:
            return {"TORCH_INSTALL_PREFIX": str(self._workshop.torch_sdk(variant.torch, toolchain))}
        if variant.pinned_torch:
            check_torch_cuda(variant, backend.torch)
        folders = (backend.torch / "nvidia" / name / "include" for name in _TORCH_CUDA_HEADERS)
        headers = [toolchain.cuda_target_dir / "include", *filter(Path.is_dir, folders)]
        return {
            "TORCH_INSTALL_PREFIX": str(backend.torch / "torch"),
            "CPLUS_INCLUDE_PATH": ":".join(map(str, headers)),
        }


def jobs_env(workshop: Workshop, variant: Variant, progress: Progress) -> dict[str, str]:
    count = workshop.settings.jobs or parallelism.budget_jobs(
        parallelism.usable_cores(), parallelism.usable_memory(), variant.package.memory_per_job
    )
    progress(f"{count} at a time")
    return {"CMAKE_BUILD_PARALLEL_LEVEL": str(count), "MAX_JOBS": str(count)}


def _move(wheel: Path, folder: Path) -> Path:
    return Path(shutil.move(wheel, folder))


def _check_platform(variant: Variant) -> None:
    package, platform = variant.package, variant.platform
    assert platform
    if not linux_host().can_build(platform):
        raise InputError(f"This machine cannot build for {platform.name}. Build on that platform.")
    if platform != host_platform() and variant.needs_target_python:
        raise InputError(
            f"{package.name} cannot be cross-built for {platform.name}: it needs that CPU's own "
            f"Python or torch to compile. Build it on an {platform.machine} machine."
        )


def _check_cache_path(cache: Path) -> None:
    if found := re.search(r"[^\w./+@~-]", str(cache), re.ASCII):
        raise InputError(
            f"The cache's path, {cache}, holds {found[0]!r}, and nvcc's and GCC's options cannot. "
            "Set WHEELMILL_CACHE_DIR to a path of letters, digits and ./_-. "
            "The project itself may be anywhere."
        )


def check_torch_cuda(variant: Variant, site_packages: Path) -> None:
    text = (site_packages / "torch" / "version.py").read_text(encoding="utf-8")
    found = re.search(r"^cuda\b.*= *['\"]([\d.]+)", text, re.MULTILINE)
    assert variant.cuda
    if not found or found[1].split(".")[0] != variant.cuda.split(".")[0]:
        built_for = f"CUDA {found[1]}" if found else "the CPU only"
        raise InputError(
            f"The index's torch {variant.torch} is built for {built_for}, and an extension on the "
            f"unstable ABI must share its CUDA major version, which {variant.cuda} does not. "
            "Choose another CUDA or torch version, or exclude this pair in the matrix."
        )
