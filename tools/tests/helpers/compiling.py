"""Small, really compiled libraries for the tests of the reader and the gate."""

import re
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from wheelmill._base.files import digest
from wheelmill._targets.gpus import for_nvcc, parse_targets

SOURCES = {
    "scale": "__global__ void scale_rows(float* x) { x[threadIdx.x] *= 2; }",
    "shift": "__global__ void shift_rows(float* x) { x[threadIdx.x] += 1; }",
    "guarded": """
        __global__ void guarded_rows(float* x) {
        #if __CUDA_ARCH__ >= 900
          x[threadIdx.x] += 1;
        #endif
        }
        __global__ void always_empty() {}""",
    "with_empty": "__global__ void halve(float* x) { *x /= 2; } __global__ void probe() {}",
    "no_kernels": "int no_kernels() { return 1; }",
}


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Compiler:
    """Each output is made once per test run."""

    patchelf = Path(sysconfig.get_path("scripts"), "patchelf")

    def __init__(self, toolchain, folder):
        self.toolchain, self.folder = toolchain, folder
        folder.mkdir(exist_ok=True)

    def cuda(self, source, gpus, *flags, named=False):
        """An object file. `named` records the source's path, as wheelmill's own builds do."""
        output = self._output("k.o", source, gpus, flags, named)
        if not output.exists():
            output.with_suffix(".cu").write_text(SOURCES[source])
            if named:
                flags = (*flags, f"-Xfatbin=--ident=csrc/{source}%20v1.cu")
            run(
                *(self.toolchain.nvcc, "-ccbin", self.toolchain.cxx, "-Xcompiler=-fPIC", *flags),
                *(*for_nvcc(parse_targets(gpus)), "-c", output.with_suffix(".cu"), "-o", output),
            )
        return output

    def library(self, *objects, code="int host() { return 0; }", flags=(), needs=(), rpath=None):
        """A stripped shared library. `needs` names libraries to link; empty ones stand in."""
        output = self._output("lib.so", objects, code, flags, needs, rpath)
        if not output.exists():
            output.with_suffix(".cpp").write_text(code)
            stubs = [self.library(flags=(f"-Wl,-soname,{name}",)) for name in needs]
            run(
                *(self.toolchain.cxx, f"-specs={self._specs_without_rpath()}", "-shared", "-fPIC"),
                *("-s", output.with_suffix(".cpp"), *objects, *flags, "-o", output),
                *("-Wl,--no-as-needed", *stubs, *([f"-Wl,-rpath,{rpath}"] if rpath else [])),
            )
        return output

    def relocatable(self, source, gpus):
        """A library that was built with -rdc and a device link."""
        unlinked, linked = self.cuda(source, gpus, "-rdc=true"), self._output("l.o", source, gpus)
        run(
            *(self.toolchain.nvcc, "-ccbin", self.toolchain.cxx, "-dlink", "-Xcompiler=-fPIC"),
            *(*for_nvcc(parse_targets(gpus)), unlinked, "-o", linked),
        )
        return self.library(unlinked, linked)

    def calling(self, *functions, **options):
        """A library that imports these C functions."""
        declarations = "".join(f'extern "C" void {name}();' for name in functions)
        calls = "".join(f"{name}();" for name in functions)
        code = f'{declarations} extern "C" void PyInit__C() {{ {calls} }}'
        return self.library(code=code, **options)

    def dll(self, library):
        """The same sections in a PE file, under the names that MSVC's linker gives them."""
        output = self._output("lib.dll", library)
        sections = ["-j", ".text"]
        for name in (".nv_fatbin", "__nv_relfatbin"):
            sections += ["-j", name, "--rename-section", f"{name}={name[:8]}"]
        run(self.toolchain.tool("objcopy"), "-O", "pei-x86-64", *sections, library, output)
        image = bytearray(output.read_bytes())
        image[image.index(b"PE\0\0") + 23] |= 0x20  # IMAGE_FILE_DLL, which objcopy cannot set
        output.write_bytes(image)
        return output

    def cuobjdump(self, path):
        """How many of each image NVIDIA's own tool finds."""
        listing = run(self.toolchain.prefix / "bin/cuobjdump", "-lelf", "-lptx", path)
        found = re.findall(r"\.(sm_\d+[af]?)\.(cubin|ptx)$", listing, re.MULTILINE)
        return Counter(f"{kind} {arch}" for arch, kind in found)

    def _specs_without_rpath(self):
        """conda's compiler would write its own prefix into every RPATH."""
        specs = self._output("specs")
        if not specs.exists():
            specs.write_text(run(self.toolchain.cxx, "-dumpspecs"))
            specs.write_text(re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))
        return specs

    def _output(self, name, *inputs):
        folder = self.folder / digest(str(self.toolchain.cxx), name, *inputs)
        folder.mkdir(exist_ok=True)
        return folder / name


@pytest.fixture(scope="session")
def compiler_for(toolchain_for, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "compiled"
    return lambda *toolkit: Compiler(toolchain_for(*toolkit), folder)


@pytest.fixture(scope="session")
def compiler(compiler_for):
    return compiler_for("12.8")
