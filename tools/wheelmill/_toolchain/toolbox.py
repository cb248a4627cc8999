"""Install what the lock pins, on demand. What downloads is imported late, since that is rare."""

import sys
import zipfile
from dataclasses import replace
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest, sha256_file
from wheelmill._plan.variant import CompiledSetup
from wheelmill._project.pyproject import Declarations
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, parse_targets
from wheelmill._targets.platform import LINUX_AARCH64, LINUX_X86_64, Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import needs, uv, windows
from wheelmill._toolchain.lockfile import Pin, check_hash
from wheelmill._toolchain.needs import Need
from wheelmill._toolchain.pins import Pins
from wheelmill._toolchain.settings import Settings
from wheelmill._toolchain.toolchain import Toolchain, targets_of, write_stub
from wheelmill._toolchain.windows import WindowsTools


def linux_host() -> Platform:
    host = Platform.host()
    if host not in (LINUX_X86_64, LINUX_AARCH64):
        raise InputError(
            "wrong-machine",
            f"Linux wheels are built on Linux (x86-64 or aarch64), and this is {host}. "
            "Choose this machine's own wheels with --platform, or `--variant pure`.",
        )
    return host


class Toolbox:
    def __init__(
        self, settings: Settings, lock: Path | None, reporter: Reporter, ref: str | None = None
    ) -> None:
        self.settings, self.reporter = settings, reporter
        self.cache = Cache(settings.cache, reporter)
        self.pins = Pins(lock, self.cache, settings.channel, settings.torch_index, ref)
        self.unreachable: set[str] = set()  # indexes that this call does without from now on

    def toolchain(
        self, cuda: Cuda | None, target: Platform, glibc: str, declared: Declarations | None = None
    ) -> Toolchain:
        host = linux_host()
        runtime = None
        if cuda and target != host:
            runtime = self._runtime(needs.cross_runtime(cuda, target))
        need = needs.compilers(cuda, target, host, glibc, declared)
        toolchain = self.pins.prefixes.install_compilers(need, self.pins.solution(need))
        return replace(toolchain, cross_runtime=runtime, arches=self.pins.arches_of(need))

    def windows_tools(self, setup: CompiledSetup, with_toolkit: bool = True) -> WindowsTools:
        """Without `with_toolkit`, the toolkit's packages are neither solved nor fetched."""
        prefixes, toolkit = self.pins.prefixes, None
        if with_toolkit and (need := needs.windows_toolkit(setup)):
            toolkit = windows.install_toolkit(prefixes, need, self.pins.of(need))
        programs = needs.WINDOWS_PROGRAMS
        extras = self._if_any(needs.windows_extras(setup))
        sccache = self._if_any(needs.WINDOWS_SCCACHE if self.settings.use_sccache else None)
        return WindowsTools(
            toolkit=toolkit,
            programs=(windows.install_programs(prefixes, programs, self.pins.of(programs)),),
            # A package for Windows may have its programs in bin/ or in Library/bin/.
            sccache=sccache and next(sccache.rglob("sccache.exe"), None),
            extras=extras and extras / "Library",
            arches=self._windows_arches(setup.cuda, toolkit) if setup.cuda else frozenset(),
        )

    def _if_any(self, need: Need | None) -> Path | None:
        return self._conda(need) if need and self.pins.of(need) else None

    def _windows_arches(self, cuda: Cuda, toolkit: Path | None) -> frozenset[Arch]:
        if cuda in BUILD_TOOLKITS:
            return BUILD_TOOLKITS[cuda].arches
        if toolkit and Platform.host().is_windows:
            return frozenset(t.arch for t in parse_targets(targets_of(toolkit / "bin/nvcc.exe")))
        return self.pins.locked_arches(cuda) or frozenset()

    def published_sdist(self, need: Need) -> Path:
        (pin,) = self.pins.of(need)

        def fetch(folder: Path) -> None:
            from wheelmill._base.http import download

            with self.reporter.step(f"Fetch {pin.name} {pin.version}"):
                download(uv.find_sdist(need.specs[0]).url, folder / "sdist")
                check_hash(need.specs[0], sha256_file(folder / "sdist"), pin.sha256)

        return self.cache.entry("sdists", f"{need.name}-{digest(pin)}", fetch) / "sdist"

    def python(self, version: str, platform: Platform | None = None) -> Path:
        """The pinned interpreter. On a system that conda-forge has none for, an installed one."""
        platform = platform or Platform.host()
        if not needs.has_pinned_python(platform):
            return self._installed_python(version)
        program = "python.exe" if platform.is_windows else "bin/python"
        return self._conda(needs.python(version, platform)) / program

    def sccache_store(self, folder: str) -> dict[str, str]:
        store = dict(self.settings.sccache_env)
        # A folder serves one server at a time, and only a package's own builds take turns.
        root = Path(store.get("SCCACHE_DIR", self.cache.area("sccache")))
        return store | {"SCCACHE_DIR": str(root / folder)}

    def torch_headers(self, setup: CompiledSetup) -> Path:
        need, version = needs.torch_headers(setup), setup.torch
        (pin,) = self.pins.of(need)

        def fetch(folder: Path) -> None:
            from wheelmill._toolchain.torch_sdk import fetch_headers

            with self.reporter.step(f"Fetch the headers of torch {version}"):
                found = fetch_headers(self._url_of(pin, need), folder / "include", self.reporter)
                check_hash(f"torch {version}'s headers", found, pin.headers_sha256)

        return self.cache.entry("torch-sdk", f"{need.name}-{digest(pin)}", fetch) / "include"

    def torch_sdk(self, setup: CompiledSetup, toolchain: Toolchain) -> Path:
        """A folder laid out like torch's own, with include/ and lib/."""
        include = self.torch_headers(setup)

        def assemble(folder: Path) -> None:
            from wheelmill._toolchain.torch_sdk import shim_symbols

            (folder / "include").symlink_to(include)
            for library, names in shim_symbols(include).items():
                soname = f"lib{library}.so"
                write_stub(folder / "lib" / soname, soname, names, toolchain.cc)

        name = f"torch-{setup.torch}-{toolchain.target.machine}-{digest(include.parent.name)}"
        return self.cache.entry("torch-sdk", name, assemble)

    def _installed_python(self, version: str) -> Path:
        try:
            found = uv.run_uv("python", "find", "--no-project", "--system", version, what="uv")
            return Path(found.splitlines()[-1])
        except StepError:
            self.reporter.note(f"Python {version} is not installed, so the running one stands in.")
            return Path(sys.executable)

    def _conda(self, need: Need) -> Path:
        return self.pins.prefixes.install(need, self.pins.of(need))

    def _runtime(self, need: Need) -> Path:
        (pin,) = self.pins.of(need)

        def fetch(folder: Path) -> None:
            from wheelmill._base.http import download

            with self.reporter.step(f"Fetch {need.key}"):
                download(self._url_of(pin, need), path := folder / "runtime.whl")
                check_hash(pin.name, sha256_file(path), pin.sha256)
                with zipfile.ZipFile(path) as wheel:
                    for member in wheel.namelist():
                        if member.endswith(".a"):
                            (folder / Path(member).name).write_bytes(wheel.read(member))
                path.unlink()

        return self.cache.entry("toolchains", f"{need.name}-{need.platform}-{digest(pin)}", fetch)

    def _url_of(self, pin: Pin, need: Need) -> str:
        wheels = uv.wheels_for(need, f"{pin.name}=={pin.version}", self.settings.torch_index)
        wheel = next((wheel for wheel in wheels if wheel.sha256 == pin.sha256), wheels[0])
        if wheel.sha256 and pin.sha256:  # what is taken from it is checked in any case
            check_hash(f"{pin.name} {pin.version} on the index", wheel.sha256, pin.sha256)
        return wheel.url
