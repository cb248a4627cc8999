"""Present a toolchain to a build backend as an ordinary compiler and CUDA install."""

import json
import re
import shutil
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import code_digest, sha256_file, write_text
from wheelmill._base.process import run
from wheelmill._build.compile.backend import Backend, torch_folder
from wheelmill._build.compile.cuda_home import (
    lay_out_toolkit,
    link_loadable,
    link_programs,
    real_nvcc,
)
from wheelmill._build.compile.jobs import job_count
from wheelmill._build.compile.without_cuda import cmake_without_cuda
from wheelmill._payloads.compiler_shim import host, module_id, nvidia_smi, running, shared, shim
from wheelmill._payloads.compiler_shim.host import torch_link
from wheelmill._plan.variant import CompiledSetup
from wheelmill._profile.gpu_support import as_glob
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import MODEL_OF, Target, for_cmake, for_torch, nvcc_code, runs_on
from wheelmill._targets.toolkits import (
    KNOWN_GPUS,
    driver_for_ptx,
    gpus_named,
    why_toolkit_cannot_target,
)
from wheelmill._toolchain.cxx_runtime import cxx_runtime
from wheelmill._toolchain.toolchain import Toolchain, nvcc_options
from wheelmill._wheel.record import GpuException

_BINUTILS = (
    *("addr2line", "ar", "as", "ld", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip"),
    *("gcc-ar", "gcc-nm", "gcc-ranlib"),
)
# torch's CUDA headers include these libraries' headers, which come with torch's own dependencies.
_TORCH_CUDA_HEADERS = ("cublas", "cusparse", "cusolver", "curand", "cufft", "cu13")
_PKG_CONFIG_FOLDERS = ("pkgconfig", "lib/pkgconfig", "share/pkgconfig")
_PACKAGE = "wheelmill_shim"


def compiler_env(
    toolchain: Toolchain, setup: CompiledSetup, backend: Backend, sccache: Path | None
) -> dict[str, str]:
    """Lay out cuda/ in the work folder, and return the variables that lead a build to it."""
    cuda = setup.cuda
    if cuda and (reason := why_toolkit_cannot_target(cuda, setup.targets, toolchain.arches)):
        message = f"CUDA {cuda} cannot build this GPU list: {reason}. Change either."
        raise InputError("unsupported-gpu", message)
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
    config = config_for(toolchain, setup, backend, sccache, link_flags)
    hooks = install_shim(tools, config, backend)
    if cuda and declared.adjusts("source-names"):
        _wrap_cudafe(home, hooks, backend)
    if cuda and declared.adjusts("nvidia-smi"):
        _install_nvidia_smi(tools, hooks, cuda, setup, backend)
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


def target_env(targets: tuple[Target, ...]) -> dict[str, str]:
    """The CPU wheel has no targets, and its build must not see this machine's GPU either."""
    if not targets:
        return {"CUDA_VISIBLE_DEVICES": "-1", "CMAKE_GENERATOR": "Ninja"}
    return {
        "CUDAARCHS": for_cmake(targets),
        "CMAKE_ARGS": f"-DCMAKE_CUDA_ARCHITECTURES={for_cmake(targets)}",
        "TORCH_CUDA_ARCH_LIST": for_torch(targets),
        # The usual way to tell a setup.py to build its kernels though it sees no GPU.
        "FORCE_CUDA": "1",
        "CMAKE_GENERATOR": "Ninja",
    }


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
    """Write the shim into `tools`, and return a folder for PYTHONPATH."""
    hooks = tools.with_name("hooks")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(shared.__file__).parent, hooks / _PACKAGE, ignore=ignore)
    (hooks / _PACKAGE / shared.CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
    start = f"from {_PACKAGE}.startup import install\ninstall()\n"
    (hooks / "sitecustomize.py").write_text(start, encoding="utf-8")
    python = backend.toolbox.python(backend.setup.python)
    caches = shim.CACHES if "compiler-cache" not in config["off"] else ()
    compilers = (name for name, tool in shim.COMPILERS.items() if tool in config["tools"])
    for name in (*compilers, *caches):
        _write_program(tools / name, _python_script(python, hooks, "shim"))
    if config["torch"]:
        Path(host.torch_link(config)).symlink_to(config["torch"])
    folder = Path(host.folder_of(config))
    folder.mkdir()
    _write_program(folder / "step", _python_script(python, hooks, "host"))
    _write_program(folder / "replay", _python_script(python, hooks, "replay"))
    # A probe's steps are many, and need no Python unless they may name this machine's CPU.
    scripts = {
        gcc: f'case "${{{host.STEPS}:+native}} $*" in\n'
        f'  *native*|*@*) exec {folder}/step {gcc} "$@" ;;\n'
        f'esac\nexec {config["tools"][gcc]} "$@"'
        for gcc in config["tools"]
        if gcc != "nvcc"
    }
    if "nvcc" in config["tools"]:
        _write_program(folder / "nvcc-steps", _python_script(python, hooks, "nvcc_steps"))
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
        _write_program(folder / name, f"#!/bin/sh\n# {identity}\n{noting}\n{script}\n")
    assembler = f'exec {tools}/as --MD "${host.ASSEMBLER_RULES}.$$" "$@"'
    _write_program(folder / "as", f"#!/bin/sh\n{assembler}\n")
    return hooks


def _wrap_cudafe(home: Path, hooks: Path, backend: Backend) -> None:
    """sccache knows it by its bytes too, so those name no Python."""
    step, python = home / "host/module-id", backend.toolbox.python(backend.setup.python)
    _write_program(step, _python_script(python, hooks, "module_id"))
    version = sha256_file(Path(module_id.__file__))
    for link in (home / "bin/cudafe++", real_nvcc(home).with_name("cudafe++")):
        real = link.readlink()
        link.unlink()
        _write_program(link, f'#!/bin/sh\n# {version}\nexec {step} {real} "$@"\n')


def _install_nvidia_smi(
    tools: Path, hooks: Path, cuda: Cuda, setup: CompiledSetup, backend: Backend
) -> None:
    """It shows a machine that has the wheel's GPUs, and the driver that came with its toolkit."""
    names = {}
    for gpu in gpus_named(setup.targets):
        model = MODEL_OF.get(gpu)
        names[gpu.code] = f"NVIDIA {model.names[0]}" if model else f"NVIDIA GPU {gpu}"
    # Only the branch is known, and this passes for any release of it.
    driver = f"{driver_for_ptx(cuda)}.999"
    machine: nvidia_smi.Machine = {"cuda": str(cuda), "driver": driver, "names": names}
    write_text(hooks / _PACKAGE / nvidia_smi.MACHINE_FILE, json.dumps(machine))
    python = backend.toolbox.python(setup.python)
    for name in nvidia_smi.PROGRAMS:
        _write_program(tools / name, _python_script(python, hooks, "nvidia_smi"))


def _python_script(python: Path, hooks: Path, module: str) -> str:
    return (
        f"#!{python} -IS\nimport sys\nsys.path.append({str(hooks)!r})\n"
        f"from {_PACKAGE}.{module} import main\nmain()\n"
    )


def _write_program(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)


def config_for(
    toolchain: Toolchain,
    setup: CompiledSetup,
    backend: Backend,
    sccache: Path | None,
    link_flags: list[str],
) -> shared.Config:
    declared, torch = setup.package.declared, torch_folder(setup, backend.toolbox)
    cache, run = backend.toolbox.cache, backend.run
    runtime = cxx_runtime(toolchain, setup.glibc, cache) if declared.adjusts("cxx-runtime") else ""
    gpus = sorted(gpus_named(setup.targets), key=lambda gpu: gpu != run.first_gpu)
    suffixed = (arch for arch in sorted(toolchain.arches) if arch.suffix)
    nvcc = {"nvcc": str(real_nvcc(backend.work / "cuda"))} if setup.cuda else {}
    fortran = {"gfortran": str(toolchain.fortran)} if toolchain.fortran else {}
    return {
        "tools": {"gcc": str(toolchain.cc), "g++": str(toolchain.cxx), **nvcc, **fortran},
        "nvcc_options": nvcc_options(toolchain) if nvcc else {},
        "sccache": str(sccache or ""),
        "cross_runtime": str(toolchain.cross_runtime or ""),
        "cuda_target": toolchain.cuda_target_dir.name,
        "cxx_runtime": str(runtime),
        "link_flags": link_flags,
        "work": str(backend.work),
        "project": str(backend.project),
        "cache": str(cache.root),
        "torch": str(torch or ""),
        "off": list(declared.no_adjust),
        "codes": list(map(nvcc_code, setup.targets)),
        "gpus": [gpu.code for gpu in gpus],
        "reach": {arch.code: _reached_by((Target(arch),)) for arch in suffixed},
        "exceptions": list(map(_exception, declared.gpu_exceptions)),
        "cxx_standard": _standard_of(torch) if torch else None,
        "debug_symbols": declared.debug_symbols,
        "expects_kernels": declared.kernels and bool(setup.cuda),
        "is_clean": backend.is_clean,
        "may_ask": run.may_ask,
        "rehearsal": run.rehearsal,
        "trial": run.trial,
        "share": run.share,
        "jobs": job_count(backend),
        "cpu_baseline": declared.cpu_baseline,
    }


def _exception(exception: GpuException) -> shared.DeclaredException:
    return {
        "source": as_glob(exception.source) if exception.source else None,
        "codes": list(map(nvcc_code, exception.targets)),
        "gpus": _reached_by(exception.targets),
    }


def _reached_by(targets: tuple[Target, ...]) -> list[str]:
    gpus = sorted({*KNOWN_GPUS, *gpus_named(targets)})
    return [gpu.code for gpu in gpus if any(runs_on(code, gpu) for code in targets)]


def _standard_of(torch: Path) -> int | None:
    """The C++ standard that this torch gives its own extensions."""
    helper = (torch / "torch/utils/cpp_extension.py").read_text(encoding="utf-8")
    # Its examples name other standards too.
    standards = re.findall(r"-std=c\+\+(\d\d)", helper)
    return int(statistics.mode(standards)) if standards else None
