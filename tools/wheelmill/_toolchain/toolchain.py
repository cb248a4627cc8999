"""An installed toolchain: where its parts are, and what its nvcc says that it can do."""

import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import write_text
from wheelmill._base.process import run
from wheelmill._targets.gpus import Arch, format_targets, parse_targets
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.lockfile import NvccAnswers

_CUDA_ERROR_STUB_LIBRARY = 34


@dataclass(frozen=True)
class Toolchain:
    prefix: Path
    host: Platform
    target: Platform
    cross_runtime: Path | None  # the folder with the target's libcudart_static.a
    extras: Path | None = None  # a prefix with only the packages that the project asked for
    arches: frozenset[Arch] = frozenset()  # what its nvcc can target

    @property
    def triplet(self) -> str:
        return f"{self.target.machine}-conda-linux-gnu"

    def tool(self, name: str) -> Path:
        return self.prefix / "bin" / f"{self.triplet}-{name}"

    @property
    def cc(self) -> Path:
        return self.tool("gcc")

    @property
    def cxx(self) -> Path:
        return self.tool("g++")

    @property
    def fortran(self) -> Path | None:
        """If the project asked for it. It is of the same GCC, or it could not have been solved."""
        path = self.extras and self.extras / "bin" / f"{self.triplet}-gfortran"
        return path if path and path.exists() else None

    @property
    def nvcc(self) -> Path:
        return self.prefix / "bin" / "nvcc"

    @property
    def cuda_target_dir(self) -> Path:
        """CUDA's headers serve every CPU type, so a cross build uses the host's."""
        name = "sbsa" if self.host.machine == "aarch64" else self.host.machine
        return self.prefix / "targets" / f"{name}-linux"

    @property
    def library_folders(self) -> tuple[Path, ...]:
        """Where the target's shared libraries are."""
        system = (self.sysroot / "lib64", self.sysroot / "usr/lib64")
        compiler = self.prefix / self.triplet / "lib"
        if self.cross_runtime:
            return (compiler, *system)
        prefixes = tuple(filter(None, (self.prefix, self.extras)))
        toolkit = (prefix / "targets" / self.cuda_target_dir.name / "lib" for prefix in prefixes)
        return (*toolkit, compiler, *(prefix / "lib" for prefix in prefixes), *system)

    @property
    def driver_stub(self) -> Path:
        """It has every function of the driver's, and each returns an error."""
        return self.cuda_target_dir / "lib/stubs/libcuda.so"

    @property
    def sysroot(self) -> Path:
        return self.prefix / self.triplet / "sysroot"


def ask_nvcc(toolchain: Toolchain) -> NvccAnswers:
    env = {"PATH": str(toolchain.nvcc.parent)}
    targets = targets_of(toolchain.nvcc)
    newest_gcc = _newest_gcc(toolchain)
    gcc = run([toolchain.cxx, "-dumpversion"], what="Asking GCC", env=env).strip()
    if newest_gcc and int(gcc.partition(".")[0]) > newest_gcc:
        raise InputError(
            "conflict",
            f"This toolkit accepts GCC up to {newest_gcc}, not {gcc}. "
            "Lower 'gcc' in the package's entry, or remove it.",
        )
    return NvccAnswers(targets, _ptx_version(toolchain, env), newest_gcc)


def targets_of(nvcc: Path) -> str:
    """It needs no host compiler. Unlike --list-gpu-code, the help has the suffixed targets too."""
    allowed = " ".join(re.findall(r"Allowed values for this option:([^.]*)", _usage_of(nvcc)))
    if not (codes := re.findall(r"'(sm_\d+[af]?)'", allowed)):
        raise StepError(f"{nvcc} --help names no GPU target. Upgrade wheelmill.")
    return format_targets(parse_targets(" ".join(codes)))


def nvcc_options(nvcc: Path) -> dict[str, tuple[str, bool]]:
    """By each spelling of an option: its short name, and whether it takes a value."""
    options = {}
    usage = _usage_of(nvcc)
    for long, value, short in re.findall(r"(?m)^(--\S+)(.*)\((-\S+)\) *$", usage):
        # The help shows no value for -MF.
        options[long] = options[short] = (short[1:], bool(value.strip()) or short == "-MF")
    return options


@cache
def _usage_of(nvcc: Path) -> str:
    return run([nvcc, "--help"], what="Asking nvcc for its options", env={"PATH": str(nvcc.parent)})


def _newest_gcc(toolchain: Toolchain) -> int | None:
    header = toolchain.cuda_target_dir / "include/crt/host_config.h"
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    found = re.search(r"^#if __GNUC__ > (\d+)\s+#error", text, re.MULTILINE)
    return int(found[1]) if found else None


def _ptx_version(toolchain: Toolchain, env: dict[str, str]) -> str | None:
    """The compile also shows that nvcc takes the toolchain's GCC."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "probe.cu"), Path(folder, "probe.ptx")
        source.write_text("__global__ void probe() {}\n", encoding="utf-8")
        host = (f"-ccbin={toolchain.cxx}", f"--target-directory={toolchain.cuda_target_dir.name}")
        try:
            run([toolchain.nvcc, *host, "-ptx", source, "-o", output], what="Trying nvcc", env=env)
        except StepError as error:
            advice = "If it wants another GCC, set 'gcc' in the package's entry."
            raise StepError(f"{error}\n{advice}") from None
        found = re.search(r"^\.version (\d+\.\d+)", output.read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None


def profile_with_top(toolchain: Toolchain, top: str) -> str:
    """The text of nvcc.profile, with another folder for the toolkit's include/, lib/ and nvvm/."""
    text = toolchain.nvcc.with_name("nvcc.profile").read_text(encoding="utf-8")
    return re.sub(r"(?m)^TOP\s*=.*", f"TOP = {top}", text)


def write_stub(path: Path, soname: str, functions: Iterable[str], cc: Path) -> None:
    """A library to link against, each of whose functions returns CUDA's error for a stub."""
    source = path.with_suffix(".c")
    lines = (f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in functions)
    write_text(source, "".join(sorted(lines)))
    path.unlink(missing_ok=True)  # it may be a hard link into another cache
    flags, env = ("-shared", "-fPIC", "-nostdlib"), {"PATH": str(cc.parent)}
    run([cc, *flags, f"-Wl,-soname,{soname}", source, "-o", path], what=f"Making {soname}", env=env)
