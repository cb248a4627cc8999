"""Its users name a wheel's whole version, and find it on one page that links to GitHub."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="window",
    version="0.3",
    long_description="A sample.",
    long_description_content_type="text/plain",
    packages=["legacy_ops"],
    install_requires=["torch==2.10.*"],
    ext_modules=[CUDAExtension("legacy_ops._C", ["csrc/ops.cpp", "csrc/twice.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
