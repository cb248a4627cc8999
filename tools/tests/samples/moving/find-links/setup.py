"""Its users get an sdist from PyPI, or a wheel from the page for their torch and CUDA."""

import os

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

if torch.cuda.is_available() or os.environ.get("FORCE_CUDA") == "1":
    extension = CUDAExtension("legacy_ops._C", ["csrc/ops.cpp", "csrc/twice.cu"])
else:
    extension = CppExtension("legacy_ops._C", ["csrc/ops.cpp"])

setup(
    name="gather",
    version="0.3",
    long_description="A sample.",
    long_description_content_type="text/plain",
    packages=["legacy_ops"],
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
)
