"""Build a Linux wheel with a pinned toolchain from conda-forge."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError
from wheelmill._base.process import run
from wheelmill._build.compile import sccache
from wheelmill._build.compile.backend import Backend, Compiled, build_venv, torch_folder
from wheelmill._build.compile.compilers import compiler_env
from wheelmill._build.compile.jobs import jobs_env
from wheelmill._build.compile.shares import exchanged
from wheelmill._payloads.compiler_shim.shared import SCCACHE_PORT
from wheelmill._plan.variant import CompiledVariant
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox, linux_host
from wheelmill._toolchain.toolchain import Toolchain
from wheelmill._toolchain.torch_index import torch_of


class Runner(Protocol):
    """Where the backend runs: on this machine, or in a container."""

    name: str

    def prepare(self, reporter: Reporter) -> None: ...

    def run(self, variant: CompiledVariant, backend: Backend, cacher: Path | None) -> Compiled: ...


class HostRunner:
    name = "native"

    def prepare(self, reporter: Reporter) -> None:
        pass

    def run(self, variant: CompiledVariant, backend: Backend, cacher: Path | None) -> Compiled:
        with compile_cache(variant, backend, cacher) as client_env:
            wheel = backend.build("wheel")
            if not cacher:
                return Compiled(wheel)
            ask: list[str | Path] = [cacher, "--show-stats", "--stats-format=json"]
            stats = run(ask, what="Asking sccache", env=client_env)
            return Compiled(wheel, sccache.CacheCounts.from_stats(stats))


@contextmanager
def compile_cache(
    variant: CompiledVariant, backend: Backend, cacher: Path | None
) -> Iterator[Mapping[str, str]]:
    """Serve sccache to the backend, if it is on. Yields its clients' settings."""
    if not cacher:
        yield {}
        return
    store, reporter = backend.toolbox.sccache_store(variant.name), backend.toolbox.reporter
    with (
        exchanged(store, variant, backend) as store,
        sccache.serve(cacher, backend.base_env(), store, reporter) as client_env,
    ):
        renamed = {sccache.PORT: SCCACHE_PORT}
        backend.extra_env |= {renamed.get(name, name): text for name, text in client_env.items()}
        yield client_env


@dataclass
class LinuxEngine:
    variant: CompiledVariant
    toolbox: Toolbox
    runner: Runner

    def __post_init__(self) -> None:
        self.name = self.runner.name
        _check_cache_path(self.toolbox.cache.root)
        if self.variant.torch and not self.variant.package.declared.torch_headers_only:
            self.name += f"-{torch_of(self.variant, self.toolbox).key}"

    def inputs(self) -> tuple[Pin, ...]:
        wanted = needs.of_variant(self.variant, linux_host())
        return tuple(pin for need in wanted for pin in self.toolbox.pins.of(need))

    def prepare(self) -> None:
        self.runner.prepare(self.toolbox.reporter)
        build_venv(self.variant, self.toolbox)
        self._torch_env(self._toolchain())
        if reason := self._why_no_sccache():
            self.toolbox.reporter.note(f"sccache is off: {reason}.")

    def configure(self, backend: Backend) -> Path | None:
        """Lead the backend to the toolchain. Returns sccache, unless that is off."""
        variant, toolchain = self.variant, self._toolchain()
        cacher = self.cacher() if backend.run.compiles else None
        backend.extra_env |= compiler_env(toolchain, variant, backend, cacher)
        backend.extra_env |= jobs_env(backend) | self._torch_env(toolchain)
        # The shim takes this back. A project's own call of sccache gets no old object, since
        # its key would not hold all that the compile read.
        backend.extra_env["SCCACHE_RECACHE"] = "1"
        return cacher

    def compile(self, backend: Backend) -> Compiled:
        variant, toolchain, cacher = self.variant, self._toolchain(), self.configure(backend)
        compiled = self.runner.run(variant, backend, cacher)
        torch = torch_folder(variant, self.toolbox)
        return replace(compiled, library_folders=toolchain.library_folders, torch=torch)

    def cacher(self) -> Path | None:
        return None if self._why_no_sccache() else self._toolchain().prefix / "bin/sccache"

    def _toolchain(self) -> Toolchain:
        variant, declared = self.variant, self.variant.package.declared
        return self.toolbox.toolchain(variant.cuda, variant.platform, variant.glibc, declared)

    def _why_no_sccache(self) -> str | None:
        if not self.toolbox.settings.use_sccache:
            return "WHEELMILL_SCCACHE says so"
        return None

    def _torch_env(self, toolchain: Toolchain) -> dict[str, str]:
        variant, torch = self.variant, torch_folder(self.variant, self.toolbox)
        if not variant.torch:
            return {}
        if not torch:
            return {"TORCH_INSTALL_PREFIX": str(self.toolbox.torch_sdk(variant, toolchain))}
        return {
            "TORCH_INSTALL_PREFIX": str(torch / "torch"),
            # scikit-build-core searches the build's own site-packages, and torch is not in that.
            "Torch_DIR": str(torch / "torch/share/cmake/Torch"),
        }


def _check_cache_path(cache: Path) -> None:
    if found := re.search(r"[^\w./+@~-]", str(cache), re.ASCII):
        raise InputError(
            "bad-setting",
            f"The cache's path, {cache}, holds {found[0]!r}, and nvcc's and GCC's options cannot. "
            "Set WHEELMILL_CACHE_DIR to a path of letters, digits and ./_-. "
            "The project itself may be anywhere.",
        )
