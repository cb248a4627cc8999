"""A setuptools project for Windows, which runs nvcc itself, and for a GPU of its own choice."""

import os
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CUDA = Path(os.environ["CUDA_PATH"])


class BuildWithNvcc(build_ext):
    def build_extension(self, extension):
        kernel = Path(self.build_temp, "twice.obj")
        kernel.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-arch=sm_75", "-Xcompiler=/MD", "-c", r"csrc\twice.cu", "-o", str(kernel)]
        self.spawn([str(CUDA / "bin/nvcc"), *flags])
        extension.extra_objects = [str(kernel)]
        super().build_extension(extension)


extension = Extension(
    "win_setuptools._C",
    ["csrc/module.c"],
    library_dirs=[str(CUDA / "lib/x64")],
    libraries=["cudart", "python3"],
)
setup(
    name="win-setuptools",
    version="1.0",
    packages=["win_setuptools"],
    ext_modules=[extension],
    cmdclass={"build_ext": BuildWithNvcc},
)
