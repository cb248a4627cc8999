"""A local image that has what cibuildwheel asks of a manylinux one, and no compiler."""

import re
import shutil
import subprocess

from wheelmill._toolchain.uv import run_uv

_PROGRAMS = "bash cat env mkdir mv rm sh sleep tar test true uname which"
# What manylinux promises beside libc.
_SYSTEM_LIBRARIES = (
    *("libdl.so.2", "libm.so.6", "libpthread.so.0", "libresolv.so.2", "librt.so.1", "libutil.so.1"),
    *("libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"),
)


def import_image(name, root, python_prefix, version):
    """Made of this machine's shell tools and a copy of the Python at `python_prefix`."""
    for folder in ("usr/bin", "usr/lib", "tmp", "opt/python"):
        (root / folder).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    for program in map(shutil.which, _PROGRAMS.split()):
        shutil.copy(program, root / "usr/bin")
        listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=False)
        for library in re.findall(r"(/\S+) \(0x", listing.stdout):
            _copy_library(library, root)
            if library.endswith("/libc.so.6"):
                for extra in _SYSTEM_LIBRARIES:
                    _copy_library(library.replace("libc.so.6", extra), root)
    tag = f"cp{version.replace('.', '')}"
    prefix = root / f"opt/python/{tag}-{tag}"
    unneeded = shutil.ignore_patterns("share", "conda-meta", "*.a", "libicu*", "tcl*", "tk*")
    shutil.copytree(python_prefix, prefix, symlinks=True, ignore=unneeded)
    options = ("--python", python_prefix / "bin/python", "--prefix", prefix, "--reinstall")
    run_uv("pip", "install", *options, "pip", "build", what="Filling the image")
    # cibuildwheel runs its own helpers with this one.
    (root / "opt/python/cp39-cp39").symlink_to(prefix.name)
    archive = shutil.make_archive(f"{root}-image", "tar", root)
    command = ["podman", "import", "--quiet", "--change", "ENV PATH=/usr/bin", archive, name]
    subprocess.run(command, check=True, capture_output=True)


def _copy_library(path, root):
    destination = root / path.lstrip("/")
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, destination)
