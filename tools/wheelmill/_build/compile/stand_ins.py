"""Put the code of inside/ where a build will run it, and tell it about the wheel."""

import json
import re
import shutil
import statistics
from pathlib import Path

from wheelmill._base.files import code_digest
from wheelmill._build.compile.backend import Backend
from wheelmill._build.compile.build_torch import torch_folder
from wheelmill._payloads.compiler_shim import host, launcher, shared
from wheelmill._plan.variant import CudaSetup
from wheelmill._profile.gpu_support import as_glob
from wheelmill._targets.gpus import Target, runs_on
from wheelmill._targets.spelling import nvcc_code
from wheelmill._targets.toolkits import KNOWN_GPUS, gpus_named
from wheelmill._toolchain.cxx_runtime import cxx_runtime
from wheelmill._toolchain.nvcc import nvcc_options
from wheelmill._toolchain.workshop import Toolchain
from wheelmill._wheel.record import GpuException

_PACKAGE = "wheelmill_inside"


def install_stand_ins(tools: Path, config: shared.Config, backend: Backend) -> Path:
    """Write the launchers into `tools`, and return a folder for PYTHONPATH."""
    hooks = tools.with_name("hooks")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(shared.__file__).parent, hooks / _PACKAGE, ignore=ignore)
    (hooks / _PACKAGE / shared.CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
    start = f"from {_PACKAGE}.startup import install\ninstall()\n"
    (hooks / "sitecustomize.py").write_text(start, encoding="utf-8")
    python = backend.workshop.python(backend.setup.python)
    caches = launcher.CACHES if "compiler-cache" not in config["off"] else ()
    for name in (*launcher.COMPILERS, *caches):
        _write_program(tools / name, _python_script(python, hooks, "launcher"))
    if config["torch"]:
        Path(host.torch_link(config)).symlink_to(config["torch"])
    folder = Path(host.folder_of(config))
    folder.mkdir()
    _write_program(folder / "step", _python_script(python, hooks, "host"))
    _write_program(folder / "nvcc-steps", _python_script(python, hooks, "nvcc_steps"))
    nvcc = f'{config["tools"]["nvcc"]} "$@"'
    listing = f'case " $* " in *" --dryrun "*) exec {folder}/nvcc-steps {nvcc} ;; esac'
    # A probe's steps are many, and need no Python unless they may name this machine's CPU.
    scripts = {
        gcc: f'case "${{{host.STEPS}:+native}} $*" in\n'
        f'  *native*|*@*) exec {folder}/step {gcc} "$@" ;;\n'
        f'esac\nexec {config["tools"][gcc]} "$@"'
        for gcc in ("gcc", "g++")
    }
    scripts["nvcc"] = f"{listing}\nexec {nvcc}"
    shim = code_digest("_payloads/compiler_shim")
    for name, script in scripts.items():
        # sccache knows a compiler by its bytes. These name all behind it, and no Python.
        identity = f"{config['tools'][name]} {shim} {sorted(config['off'])}"
        _write_program(folder / name, f"#!/bin/sh\n# {identity}\n{script}\n")
    assembler = f'exec {tools}/as --MD "${host.ASSEMBLER_RULES}.$$" "$@"'
    _write_program(folder / "as", f"#!/bin/sh\n{assembler}\n")
    return hooks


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
    setup: CudaSetup,
    backend: Backend,
    sccache: Path | None,
    link_flags: list[str],
) -> shared.Config:
    declared, torch = setup.package.declared, torch_folder(setup, backend.workshop)
    cache, run = backend.workshop.cache, backend.run
    runtime = cxx_runtime(toolchain, setup.glibc, cache) if declared.adjusts("cxx-runtime") else ""
    gpus = sorted(gpus_named(setup.targets), key=lambda gpu: gpu != run.first_gpu)
    suffixed = (arch for arch in sorted(toolchain.arches) if arch.suffix)
    return {
        "tools": {"gcc": str(toolchain.cc), "g++": str(toolchain.cxx), "nvcc": str(toolchain.nvcc)},
        "nvcc_options": nvcc_options(toolchain),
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
        "expects_kernels": declared.kernels,
        "is_clean": backend.is_clean,
        "may_ask": run.may_ask,
        "rehearsal": run.rehearsal,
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
