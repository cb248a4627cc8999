"""Present a Linux toolchain to a build backend as an ordinary compiler and CUDA install."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from wheelmill._base.files import code_digest, sha256_file, write_text
from wheelmill._base.process import run
from wheelmill._build.compile.backend import Backend, torch_folder
from wheelmill._build.compile.cuda_home import (
    lay_out_toolkit,
    link_loadable,
    link_programs,
    real_nvcc,
)
from wheelmill._build.compile.shim_setup import (
    check_toolkit_targets,
    install_nvidia_smi,
    shim_config,
    target_env,
    write_command,
    write_program,
    write_shim,
)
from wheelmill._build.compile.without_cuda import cmake_without_cuda
from wheelmill._payloads.compiler_shim import host, module_id, running, shared
from wheelmill._payloads.compiler_shim.host import torch_link
from wheelmill._plan.variant import CompiledSetup
from wheelmill._toolchain.cxx_runtime import cxx_runtime
from wheelmill._toolchain.toolchain import Toolchain

_BINUTILS = (
    *("addr2line", "ar", "as", "ld", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip"),
    *("gcc-ar", "gcc-nm", "gcc-ranlib"),
)
# torch's CUDA headers include these libraries' headers, which come with torch's own dependencies.
_TORCH_CUDA_HEADERS = ("cublas", "cusparse", "cusolver", "curand", "cufft", "cu13")
_PKG_CONFIG_FOLDERS = ("pkgconfig", "lib/pkgconfig", "share/pkgconfig")


def compiler_env(
    toolchain: Toolchain, setup: CompiledSetup, backend: Backend, sccache: Path | None
) -> dict[str, str]:
    """Lay out cuda/ in the work folder, and return the variables that lead a build to it."""
    cuda = setup.cuda
    check_toolkit_targets(setup, toolchain.arches)
    home, tools, declared = backend.work / "cuda", backend.work / "cuda/bin", setup.package.declared
    tools.mkdir(parents=True)
    for name in _BINUTILS:
        is_idle = name == "strip" and declared.debug_symbols
        (tools / name).symlink_to("/bin/true" if is_idle else toolchain.tool(name))
    if cuda:
        lay_out_toolkit(toolchain, home)
    extras = home / "added" if toolchain.extras else None  # one path, whatever they are
    if extras and toolchain.extras:
        extras.symlink_to(toolchain.extras)
    # Those whose include/ and lib/ a build searches. A cross build can use none of them.
    own = [home if cuda else None, extras]
    prefixes = [] if toolchain.cross_runtime else list(filter(None, own))
    link_flags = [f"-specs={_write_specs(toolchain, home)}"] if declared.adjusts("rpath") else []
    if declared.adjusts("search-paths"):
        last = toolchain.cross_runtime or (home / "lib/stubs" if cuda else None)
        link_flags += [f"-L{path}" for path in (*(p / "lib" for p in prefixes), last) if path]
    if declared.adjusts("strip") and not declared.debug_symbols:
        link_flags.append("-s")
    config = _config_for(toolchain, setup, backend, sccache, link_flags)
    hooks = install_shim(tools, config, backend)
    if cuda and declared.adjusts("source-names"):
        _wrap_cudafe(home, hooks, backend)
    if cuda and declared.adjusts("nvidia-smi"):
        install_nvidia_smi(tools, hooks, cuda, setup, backend)
    cmake = _cmake_lines(toolchain, prefixes)
    cmake += [] if cuda else cmake_without_cuda(torch_folder(setup, backend.toolbox), home)
    write_text(home / "toolchain.cmake", "\n".join(cmake) + "\n")
    env = {
        "PATH": _joined([tools, extras and extras / "bin", link_programs(toolchain, home)]),
        "PYTHONPATH": str(hooks),
        "CC": str(tools / "gcc"),
        "CXX": str(tools / "g++"),
        # These replace the flags that conda's Python was built with, its RPATH among them.
        "LDSHARED": f"{tools / 'gcc'} -pthread -shared",
        "LDCXXSHARED": f"{tools / 'g++'} -pthread -shared",
        "CMAKE_TOOLCHAIN_FILE": str(home / "toolchain.cmake"),
        # Or else torch puts the toolchain's sccache in front of the shim.
        "TORCH_NO_COMPILER_WRAPPER": "1",
        **(_toolkit_env(toolchain, home) if cuda else {}),
        **target_env(setup.targets),
    }
    if toolchain.fortran:
        env |= dict.fromkeys(("FC", "F77", "F90"), str(tools / "gfortran"))
    if declared.debug_symbols:
        env["SKBUILD_INSTALL_STRIP"] = "false"
    if toolchain.cross_runtime:
        env["_PYTHON_HOST_PLATFORM"] = f"linux-{toolchain.target.machine}"
    if prefixes:
        env["CMAKE_PREFIX_PATH"] = _joined(prefixes)
        folders = (prefix / name for prefix in prefixes for name in _PKG_CONFIG_FOLDERS)
        env["PKG_CONFIG_PATH"] = _joined(folder for folder in folders if folder.is_dir())
    if prefixes and declared.adjusts("search-paths"):
        env["LD_LIBRARY_PATH"] = _joined(_loader_folders(toolchain, config, home))
        if cuda and config["torch"]:
            prefixes += (Path(torch_link(config), "nvidia", name) for name in _TORCH_CUDA_HEADERS)
        headers = _link_headers(prefixes, home / "supplied")
        env |= dict.fromkeys(("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"), str(headers))
    return env


def _joined(folders: Iterable[Path | None]) -> str:
    return ":".join(str(folder) for folder in folders if folder)


def _loader_folders(toolchain: Toolchain, config: shared.Config, home: Path) -> Iterator[Path]:
    """Where a program that the build compiles and runs finds its libraries, with no RPATH."""
    if "nvcc" in config["tools"]:
        # The script may import torch, whose libraries must not be mixed with another release's.
        yield from sorted(Path(torch_link(config)).glob("nvidia/*/lib"))
        yield home / "lib"
    if toolchain.extras:
        yield link_loadable(toolchain, home / "loadable")


def _toolkit_env(toolchain: Toolchain, home: Path) -> dict[str, str]:
    return {
        "CUDACXX": str(home / "bin/nvcc"),
        "CUDAHOSTCXX": str(toolchain.cxx),
        **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAHOME", "CUDA_ROOT"), str(home)),
        "LDFLAGS": f"-L{home / 'lib64'}",
    }


def _link_headers(prefixes: list[Path], folder: Path) -> Path:
    """gcc searches this after all that a project names.

    It is a folder of its own, since gcc moves a project's -I to the end if that is searched anyway.
    """
    folder.mkdir()
    for path in (path for prefix in prefixes for path in sorted(prefix.glob("include/*"))):
        if not (folder / path.name).is_symlink():
            (folder / path.name).symlink_to(path)
    return folder


def _cmake_lines(toolchain: Toolchain, prefixes: list[Path]) -> list[str]:
    # CMake would search its own prefix, and find the OpenSSL and zlib that it runs on.
    lines = [f'list(APPEND CMAKE_SYSTEM_IGNORE_PREFIX_PATH "{toolchain.prefix}")']
    if toolchain.cross_runtime:
        machine = toolchain.target.machine
        lines += ["set(CMAKE_SYSTEM_NAME Linux)", f"set(CMAKE_SYSTEM_PROCESSOR {machine})"]
    if prefixes:
        # A program of `try_run`, as in find_package(Torch), must find the toolkit's libraries.
        folders = ";".join(str(prefix / "lib") for prefix in prefixes)
        lines += [
            "get_property(_wheelmill_is_trial GLOBAL PROPERTY IN_TRY_COMPILE)",
            "if(_wheelmill_is_trial)",
            f'  list(APPEND CMAKE_BUILD_RPATH "{folders}")',
            "endif()",
        ]
    return lines


def _write_specs(toolchain: Toolchain, home: Path) -> Path:
    """conda's GCC puts its own prefix into RPATH. Copy its specs without that rule."""
    found = run([toolchain.cxx, "-print-file-name=specs"], what="Finding GCC's specs", env={})
    original = Path(found.strip())
    text = original.read_text(encoding="utf-8") if original.is_absolute() else ""
    path = home / "no-rpath.specs"
    path.write_text(text.replace(f"-rpath {toolchain.prefix}/lib", ""), encoding="utf-8")
    return path


def install_shim(tools: Path, config: shared.Config, backend: Backend) -> Path:
    """Write the shim, and what stands between it and gcc. Returns a folder for PYTHONPATH."""
    hooks = write_shim(tools, config, backend)
    if config["torch"]:
        Path(host.torch_link(config)).symlink_to(config["torch"])
    folder = Path(host.folder_of(config))
    folder.mkdir()
    write_command(folder / "step", hooks, backend, "host")
    write_command(folder / "replay", hooks, backend, "replay")
    # A probe's steps are many, and need no Python unless they may name this machine's CPU.
    scripts = {
        gcc: f'case "${{{host.STEPS}:+native}} $*" in\n'
        f'  *native*|*@*) exec {folder}/step {gcc} "$@" ;;\n'
        f'esac\nexec {config["tools"][gcc]} "$@"'
        for gcc in config["tools"]
        if gcc != "nvcc"
    }
    if "nvcc" in config["tools"]:
        write_command(folder / "nvcc-steps", hooks, backend, "nvcc_steps")
        nvcc = f'{config["tools"]["nvcc"]} "$@"'
        listing = f'case " $* " in *" --dryrun "*) exec {folder}/nvcc-steps {nvcc} ;; esac'
        # sccache keeps only nvcc's steps, yet first preprocesses for a key to the whole call.
        # Were it ever to keep that too, a key that never comes again would only cost time.
        idle = f'case "${{{running.CALLERS}:+ $*}}" in *" -E -Xcompiler=-P")'
        idle += " exec /bin/cat /proc/sys/kernel/random/uuid ;; esac"
        scripts["nvcc"] = f"{listing}\n{idle}\nexec {nvcc}"
    version = code_digest("_payloads/compiler_shim")
    off = set(config["off"]) - {"jobs", "nvidia-smi", "nvidia-libraries"}  # these change no object
    for name, script in scripts.items():
        # sccache knows a compiler by its bytes. These name all behind it, and no Python.
        identity = f"{Path(config['tools'][name]).resolve()} {version} {sorted(off)}"
        noting = f'echo $PPID >> "${{{running.CALLERS}:-/dev/null}}"'
        write_program(folder / name, f"#!/bin/sh\n# {identity}\n{noting}\n{script}\n")
    assembler = f'exec {tools}/as --MD "${host.ASSEMBLER_RULES}.$$" "$@"'
    write_program(folder / "as", f"#!/bin/sh\n{assembler}\n")
    return hooks


def _wrap_cudafe(home: Path, hooks: Path, backend: Backend) -> None:
    """sccache knows it by its bytes too, so those name no Python."""
    step = home / "host/module-id"
    write_command(step, hooks, backend, "module_id")
    version = sha256_file(Path(module_id.__file__))
    for link in (home / "bin/cudafe++", real_nvcc(home).with_name("cudafe++")):
        real = link.readlink()
        link.unlink()
        write_program(link, f'#!/bin/sh\n# {version}\nexec {step} {real} "$@"\n')


def _config_for(
    toolchain: Toolchain,
    setup: CompiledSetup,
    backend: Backend,
    sccache: Path | None,
    link_flags: list[str],
) -> shared.Config:
    declared, tools = setup.package.declared, {"gcc": toolchain.cc, "g++": toolchain.cxx}
    tools |= {"nvcc": real_nvcc(backend.work / "cuda")} if setup.cuda else {}
    tools |= {"gfortran": toolchain.fortran} if toolchain.fortran else {}
    config = shim_config(tools, toolchain.arches, setup, backend, sccache)
    if declared.adjusts("cxx-runtime"):
        config["cxx_runtime"] = str(cxx_runtime(toolchain, setup.glibc, backend.toolbox.cache))
    config["cross_runtime"] = str(toolchain.cross_runtime or "")
    config["cuda_target"], config["link_flags"] = toolchain.cuda_target_dir.name, link_flags
    config["debug_symbols"], config["cpu_baseline"] = declared.debug_symbols, declared.cpu_baseline
    return config
