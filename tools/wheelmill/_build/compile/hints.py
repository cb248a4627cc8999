"""Likely causes of a failed build that the compiler cannot know, each with its cure."""

import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelmill._gate.terms import Finding
from wheelmill._project.build_files import BuildFiles
from wheelmill._project.package import Package
from wheelmill._targets.libraries import cuda_library_named, stem
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.requirements import requirement_for

_LITTLE_SPACE = 100 * 10**6
_SWITCHES_SHOWN = 4
_KILLED = re.compile(r"Killed|SIGKILL|signal 9|died due to signal|out of memory|bad_alloc")
# CMake indents the text of an error. It says the same of an optional package, after `--`.
_MISSING_PACKAGE = r"(?m)^ +Could NOT find (\w+)"
_MISSING_LIBRARY = (
    r"error: ([\w.+-]+?)(?:/[\w/.+-]+)?\.(?:h|hpp|cuh): No such file",
    r"cannot open source file \"([\w.+-]+?)(?:/[\w/.+-]+)?\.(?:h|hpp|cuh)\"",
    r"cannot find -l:?([\w.+-]+)",
    r"links to(?::| target)\s+\"?CUDA::(\w+?)(?:_static)?\b",
    r"CUDA_(\w+?)_LIBRARY[ -](?:NOTFOUND|\(ADVANCED)",
    _MISSING_PACKAGE,
)
# torch only warns that it finds no NumPy.
_MISSING_MODULE = re.compile(r"(?<!initialize NumPy: )No module named '(\w+)")
_WANTS_CUDA = re.compile(
    r"CUDA_HOME|CUDA_COMPILER|CUDAToolkit|\bnvcc\b|\b(cuda|cublas|cusparse)\w*\.h\b|\.cu\b"
)
_LEVERS = "In a matrix or under [tool.wheelmill], each flag is a key of the same name."


def with_hints(error: str, log: str, package: Package, work: Path, is_for_cpu: bool = False) -> str:
    """`log` is all that the failed command printed."""
    cures = list(dict.fromkeys(_missing_parts(log, package, is_for_cpu)))
    hints = [*_machine_faults(error, work), *cures, *([_LEVERS] if cures else [])]
    if is_for_cpu and _WANTS_CUDA.search(error):
        hints.append(
            f"The CPU wheel is built with no CUDA. If {package.title} has a switch for that, set "
            "it in its entry, as in `for-cuda: {cpu: {env: {NAME: VALUE}}}`. If it cannot do "
            "without CUDA, exclude its CPU wheel."
        )
    return "\n".join([error, *(f"hint: {hint}" for hint in hints)])


def gate_hints(errors: Sequence[Finding], facts: Facts, package: Package) -> str:
    """The flags for what the gate, which knows no flags of a build, can only describe."""
    codes, hints = {error.code for error in errors}, ""
    if "driver-link/needed" in codes:
        hints += "\nhint: With no matrix, give that reason as --set links-driver='it calls its API'"
    if "gpu-coverage/no-kernels" in codes and not any(lib.images for lib in facts.libraries):
        hints += f"\n{cpu_only_message(package)}"
    return hints


def cpu_only_message(package: Package) -> str:
    switches = BuildFiles(package.folder).cuda_switches()[:_SWITCHES_SHOWN]
    lines = [f"{package.title} is configured for the CPU only: it compiles no CUDA source."]
    if switches:
        lines.append("hint: Its build files have these switches. Try the first:")
        lines += [f"  {switch}" for switch in switches]
    else:
        lines.append("hint: Its build files show no switch for CUDA. Look in its README for one.")
    lines.append("hint: If it has no kernels of its own, say so with --set kernels=false.")
    return "\n".join(lines)


def _machine_faults(error: str, work: Path) -> Iterator[str]:
    if _KILLED.search(error):
        yield (
            "A compiler was killed, most often for want of memory. "
            "Lower WHEELMILL_JOBS, or raise memory-per-job under [tool.wheelmill]."
        )
    # A compiler may not say why it could not write, and frees a little as it cleans up.
    is_nearly_full = work.exists() and shutil.disk_usage(work).free < _LITTLE_SPACE
    if is_nearly_full or "No space left" in error:
        yield "The disk is full. Free some space (`wheelmill cache prune`) and run again."


def _missing_parts(log: str, package: Package, is_for_cpu: bool) -> Iterator[str]:
    for pattern in _MISSING_LIBRARY:
        for name in re.findall(pattern, log):
            library = cuda_library_named(name) or cuda_library_named(stem(name))
            if library and not is_for_cpu and library.conda not in package.declared.toolchain:
                yield f"The toolchain lacks {name}. Add it with --toolchain {library.conda}"
            elif not library and pattern == _MISSING_PACKAGE:
                yield f"If conda-forge has {name}, add it with --toolchain {name.lower()}"
    for module in _MISSING_MODULE.findall(log)[-1:]:
        if module == "torch":
            yield "The build imports torch. Say so with --set torch-abi=unstable --torch VERSION"
        elif module != package.title.replace("-", "_"):
            requirement = shlex.quote(requirement_for(module))
            yield f"The build imports {module}, undeclared. Add it: --build-requires {requirement}"
    if re.search(r"(?i)download|urlopen|URLError|ConnectionError", log):
        files = BuildFiles(package.folder)
        for name, yes in files.download_switches().items():
            if name not in package.declared.env and name not in files.force_build_switches():
                yield f"If its download is not needed, this may turn it off: --env {name}={yes}"
    if re.search(r"unsupported GNU version|must be less than|maximum required version", log):
        yield "The host compiler is too new. Choose an older one, as with --gcc 12"
