"""Its users get a pure wheel from PyPI, or a compiled one from an index beside its docs."""

import os
import runpy

from setuptools import setup

compiled = {}
if os.environ.get("BUILD_NO_CUDA") != "1":
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension

    extension = CUDAExtension("legacy_ops._C", ["csrc/ops.cpp", "csrc/twice.cu"])
    compiled = {"ext_modules": [extension], "cmdclass": {"build_ext": BuildExtension}}

setup(
    name="splat",
    version=runpy.run_path("legacy_ops/version.py")["__version__"],
    long_description="A sample.",
    long_description_content_type="text/plain",
    packages=["legacy_ops"],
    install_requires=["torch"],
    **compiled,
)
