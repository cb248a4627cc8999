"""Put the compiler shim into a build's folder, and tell it of the wheel. For Linux and Windows."""

import io
import json
import re
import shutil
import statistics
import sys
import zipfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import write_text
from wheelmill._build.compile.backend import Backend, torch_folder
from wheelmill._build.compile.jobs import job_count
from wheelmill._payloads.compiler_shim import nvidia_smi, shared, shim
from wheelmill._plan.variant import CompiledSetup
from wheelmill._profile.gpu_support import as_glob
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import (
    MODEL_OF,
    Arch,
    Target,
    for_cmake,
    for_torch,
    nvcc_code,
    runs_on,
)
from wheelmill._targets.toolkits import (
    KNOWN_GPUS,
    driver_for_ptx,
    gpus_named,
    why_toolkit_cannot_target,
)
from wheelmill._toolchain.toolchain import nvcc_options
from wheelmill._wheel.record import GpuException

_PACKAGE = "wheelmill_shim"


def check_toolkit_targets(setup: CompiledSetup, arches: frozenset[Arch]) -> None:
    if setup.cuda and (reason := why_toolkit_cannot_target(setup.cuda, setup.targets, arches)):
        message = f"CUDA {setup.cuda} cannot build this GPU list: {reason}. Change either."
        raise InputError("unsupported-gpu", message)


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


def write_shim(tools: Path, config: shared.Config, backend: Backend) -> Path:
    """Write its commands into `tools`, and return a folder for PYTHONPATH."""
    hooks = tools.with_name("hooks")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(shared.__file__).parent, hooks / _PACKAGE, ignore=ignore)
    (hooks / _PACKAGE / shared.CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
    start = f"from {_PACKAGE}.startup import install\ninstall()\n"
    (hooks / "sitecustomize.py").write_text(start, encoding="utf-8")
    caches = shim.CACHES if "compiler-cache" not in config["off"] else ()
    compilers = (name for name, tool in shim.COMPILERS.items() if tool in config["tools"])
    for name in (*compilers, *caches):
        write_command(tools / name, hooks, backend, "shim")
    return hooks


def install_nvidia_smi(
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
    for name in nvidia_smi.PROGRAMS:
        write_command(tools / name, hooks, backend, "nvidia_smi")


def write_command(path: Path, hooks: Path, backend: Backend, module: str, *given: str) -> None:
    """A program that calls that module's `main`, with the build's Python."""
    python = backend.toolbox.python(backend.setup.python)
    text = (
        f"import sys\nsys.path.append({str(hooks)!r})\n"
        f"from {_PACKAGE}.{module} import main\nmain(*{given!r})\n"
    )
    if sys.platform == "win32":
        path = path.with_suffix(".exe")
        path.unlink(missing_ok=True)  # it may be a hard link to the toolkit's own
        path.write_bytes(as_windows_program(text, str(python)))
    else:
        write_program(path, f"#!{python} -IS\n{text}")


def as_windows_program(script: str, python: str, flags: str = "-IS") -> bytes:
    """As pip makes a package's commands: distlib's launcher, then a #! line and a zip."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), script)
    launcher = files("distlib").joinpath("t64.exe").read_bytes()
    return launcher + f'#!"{python}" {flags}\n'.encode() + packed.getvalue()


def write_program(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)


def shim_config(
    tools: Mapping[str, Path],
    arches: frozenset[Arch],
    setup: CompiledSetup,
    backend: Backend,
    sccache: Path | None,
) -> shared.Config:
    """What concerns only gcc is left empty."""
    declared, torch = setup.package.declared, torch_folder(setup, backend.toolbox)
    run = backend.run
    gpus = sorted(gpus_named(setup.targets), key=lambda gpu: gpu != run.first_gpu)
    suffixed = (arch for arch in sorted(arches) if arch.suffix)
    return {
        "tools": {name: path.as_posix() for name, path in tools.items()},
        "nvcc_options": nvcc_options(tools["nvcc"]) if "nvcc" in tools else {},
        "sccache": sccache.as_posix() if sccache else "",
        "cross_runtime": "",
        "cuda_target": "",
        "cxx_runtime": "",
        "link_flags": [],
        "debug_symbols": False,
        "cpu_baseline": None,
        "work": backend.work.as_posix(),
        "project": backend.project.as_posix(),
        "cache": backend.toolbox.cache.root.as_posix(),
        "torch": torch.as_posix() if torch else "",
        "off": list(declared.no_adjust),
        "codes": list(map(nvcc_code, setup.targets)),
        "gpus": [gpu.code for gpu in gpus],
        "reach": {arch.code: _reached_by((Target(arch),)) for arch in suffixed},
        "exceptions": list(map(_exception, declared.gpu_exceptions)),
        "cxx_standard": _standard_of(torch) if torch else None,
        "expects_kernels": declared.kernels and bool(setup.cuda),
        "is_clean": backend.is_clean,
        "may_ask": run.may_ask,
        "rehearsal": run.rehearsal,
        "trial": run.trial,
        "share": run.share,
        "jobs": job_count(backend),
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
