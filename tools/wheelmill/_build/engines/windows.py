"""Build a Windows wheel with a pinned toolkit, the machine's MSVC, and the shim of Linux builds."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from wheelmill._base.errors import StepError, listing
from wheelmill._base.files import digest, write_text
from wheelmill._build.compile.backend import (
    Backend,
    Compiled,
    build_venv,
    importable_torch,
    torch_folder,
)
from wheelmill._build.compile.cuda_home import lay_out_for_windows
from wheelmill._build.compile.jobs import jobs_env
from wheelmill._build.compile.shim_setup import (
    check_toolkit_targets,
    install_nvidia_smi,
    shim_config,
    target_env,
    write_command,
    write_shim,
)
from wheelmill._build.compile.without_cuda import cmake_without_cuda
from wheelmill._build.engines.linux import HostRunner
from wheelmill._payloads.compiler_shim import host, msvc
from wheelmill._plan.variant import CompiledVariant
from wheelmill._targets.platform import WINDOWS
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.msvc import choose_toolset, cuda_variable, installed_toolkit
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_index import torch_of
from wheelmill._toolchain.windows import WindowsTools

# The shim's changes that are made with gcc's options.
_FOR_GCC_ONLY = ("source-names", "native-cpu")
_TOOLKIT_FOLDERS = ("bin", "include", "lib", "nvvm", "extras/CUPTI")


@dataclass
class WindowsEngine:
    variant: CompiledVariant
    toolbox: Toolbox
    with_msvc: bool = True  # False where a script is only asked for its version or its sdist

    def __post_init__(self) -> None:
        variant, self.name = self.variant, "windows"
        self._installed = installed_toolkit(variant.cuda, os.environ) if variant.cuda else None
        if variant.torch:
            self.name += f"-{torch_of(variant, self.toolbox).key}"

    def inputs(self) -> tuple[Pin, ...]:
        unused = needs.windows_toolkit(self.variant) if self._installed else None
        wanted = (need for need in needs.of_variant(self.variant, WINDOWS) if need != unused)
        return tuple(pin for need in wanted for pin in self.toolbox.pins.of(need))

    def prepare(self) -> None:
        check_toolkit_targets(self.variant, self._tools.arches)
        self._compilers()
        build_venv(self.variant, self.toolbox)
        if not self._cacher():
            is_off = not self.toolbox.settings.use_sccache
            reason = "WHEELMILL_SCCACHE says so" if is_off else "neither the lock nor PATH has one"
            self.toolbox.reporter.note_once(reason, f"sccache is off: {reason}.")

    def compile(self, backend: Backend) -> Compiled:
        cacher = self._cacher() if backend.run.compiles else None
        backend.extra_env |= self.env(backend, cacher) | jobs_env(backend)
        compiled = HostRunner().run(self.variant, backend, cacher)
        return replace(compiled, library_folders=self._library_folders(), torch=self._torch())

    def env(self, backend: Backend, cacher: Path | None) -> dict[str, str]:
        """Lay out cuda/ in the work folder, and return the variables that lead a build to it."""
        variant, tools, home = self.variant, self._tools, backend.work / "cuda"
        (programs := home / "bin").mkdir(parents=True)
        compilers = self._compilers() if self.with_msvc else {}
        if tools.toolkit:
            compilers["nvcc"] = lay_out_for_windows(tools.toolkit, home)
        config = shim_config(compilers, tools.arches, variant, backend, cacher)
        config["off"] += _FOR_GCC_ONLY
        hooks = write_shim(programs, config, backend)
        prompt = (self._prompt if self.with_msvc else {}) | {"DISTUTILS_USE_SDK": "1"}
        # The caller's own folders come later, after the build's Python.
        own = os.environ["PATH"].split(os.pathsep)
        added = [each for each in prompt.pop("PATH", "").split(os.pathsep) if each not in own]
        extras = tools.extras and tools.extras / "bin"
        env = prompt | target_env(variant.targets)
        env |= {"PATH": _joined([programs, extras, *tools.programs, *added])}
        env |= {"PYTHONPATH": str(hooks), "TORCH_NO_COMPILER_WRAPPER": "1"}
        # Or else CMake would take a c++.exe, such as Strawberry Perl's, that is on PATH.
        env |= dict.fromkeys(("CC", "CXX"), str(programs / "cl.exe"))
        cmake = shutil.which("cmake", path=_joined([extras, *tools.programs]))
        write_command(programs / "cmake", hooks, backend, "cmake", str(cmake))
        # With no type, CMake takes Debug for MSVC, whose runtime no user has.
        env["CMAKE_BUILD_TYPE"] = "Release"
        if variant.cuda:
            (steps := Path(host.folder_of(config))).mkdir()
            write_command(steps / "nvcc", hooks, backend, "nvcc_steps", config["tools"]["nvcc"])
            if variant.package.declared.adjusts("nvidia-smi"):
                install_nvidia_smi(programs, hooks, variant.cuda, variant, backend)
            names = ("CUDA_HOME", "CUDA_PATH", "CUDAHOME", "CUDA_ROOT", cuda_variable(variant.cuda))
            env |= dict.fromkeys(names, str(home)) | {"CUDACXX": str(programs / "nvcc.exe")}
        else:
            lines = cmake_without_cuda(torch_folder(variant, self.toolbox), home)
            write_text(home / "toolchain.cmake", "\n".join(lines) + "\n")
            env["CMAKE_TOOLCHAIN_FILE"] = str(home / "toolchain.cmake")
        if tools.extras:
            env["CMAKE_PREFIX_PATH"] = str(tools.extras)
        if variant.package.declared.adjusts("search-paths"):
            for name, parts in (("INCLUDE", ("include",) * 2), ("LIB", ("lib/x64", "lib"))):
                found = zip((tools.toolkit and home, tools.extras), parts, strict=True)
                ours = [prefix / part for prefix, part in found if prefix]
                env[name] = _joined([prompt.get(name) or os.environ.get(name), *ours])
        if torch := self._torch():
            env["TORCH_INSTALL_PREFIX"] = str(torch / "torch")
            env["Torch_DIR"] = str(torch / "torch/share/cmake/Torch")
        return env

    @cached_property
    def _tools(self) -> WindowsTools:
        tools = self.toolbox.windows_tools(self.variant, with_toolkit=not self._installed)
        return replace(tools, toolkit=self._copy_of(self._installed)) if self._installed else tools

    def _copy_of(self, toolkit: Path) -> Path:
        """Each build makes hard links to it, which need the same drive, and the right to write."""
        message = f"Using the CUDA toolkit in {toolkit}, and not the lock's."
        self.toolbox.reporter.note_once(message, message)
        folders = [toolkit / name for name in _TOOLKIT_FOLDERS if (toolkit / name).is_dir()]
        found = ((path, path.stat()) for folder in folders for path in sorted(folder.rglob("*")))
        key = digest([(path, each.st_size, each.st_mtime_ns) for path, each in found])

        def fill(copy: Path) -> None:
            with self.toolbox.reporter.step(f"Copy {toolkit} into the cache"):
                for folder in folders:
                    to = copy / folder.relative_to(toolkit)
                    shutil.copytree(folder, to, copy_function=shutil.copyfile)

        return self.toolbox.cache.entry("toolchains", f"installed-{key}", fill)

    @cached_property
    def _prompt(self) -> dict[str, str]:
        """The variables that MSVC needs, beyond those of this process."""
        toolset = choose_toolset(self.variant.cuda, self._tools.toolkit, os.environ)
        if not toolset:
            return {}
        message = f"Using MSVC {toolset.version} of {toolset.studio}."
        self.toolbox.reporter.note_once(message, message)
        return toolset.variables(os.environ)

    def _variable(self, name: str) -> str:
        return self._prompt.get(name) or os.environ.get(name, "")

    def _compilers(self) -> dict[str, Path]:
        """Those beside cl, since Git has a link.exe too."""
        cl = shutil.which("cl", path=self._variable("PATH"))
        found = {name: Path(cl or "").with_name(f"{name}.exe") for name in msvc.TOOLS if cl}
        if lacking := [f"{n}.exe" for n in msvc.TOOLS if not (cl and found[n].is_file())]:
            raise StepError(f"MSVC has no {listing(lacking)}. Repair its Visual Studio.")
        return found

    def _cacher(self) -> Path | None:
        if not self.toolbox.settings.use_sccache:
            return None
        found = self._tools.sccache or shutil.which("sccache")
        return Path(found) if found else None

    def _torch(self) -> Path | None:
        """Even the stable ABI takes a whole torch here, for its import libraries."""
        return importable_torch(self.variant, self.toolbox) if self.variant.torch else None

    def _library_folders(self) -> tuple[Path, ...]:
        toolkit, extras = self._tools.toolkit, self._tools.extras
        folders = [toolkit / "bin", toolkit / "bin/x64"] if toolkit else []
        # The copies of Microsoft's runtime that may be shipped. conda's may be older than MSVC.
        if runtimes := self._variable("VCTOOLSREDISTDIR"):
            folders += sorted(Path(runtimes).glob("x64/Microsoft.VC*"))
        return (*folders, extras / "bin") if extras else tuple(folders)


def _joined(folders: Iterable[Path | str | None]) -> str:
    return os.pathsep.join(str(folder) for folder in folders if folder)
