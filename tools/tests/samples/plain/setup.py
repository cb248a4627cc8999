"""A setuptools project with no torch, which runs nvcc itself."""

import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithNvcc(build_ext):
    def build_extension(self, extension):
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        command = ["nvcc", "-Xcompiler=-fPIC", "-arch=native", "-c", *extension.sources]
        subprocess.check_call([*command, "-o", "kernel.o"])
        libraries = ["cudart_static", "stdc++"]
        self.compiler.link_shared_object(["kernel.o"], str(library), libraries=libraries)


setup(
    name="plain",
    version="1.0",
    packages=["plain"],
    ext_modules=[Extension("plain.kernel", ["kernel.cu"])],
    cmdclass={"build_ext": BuildWithNvcc},
)
