"""Show the CPU wheel's build a machine that has no CUDA, even where this one has."""

import os
import shutil
import sys
from pathlib import Path

from wheelmill._base.files import write_text

# By these a script tells that the machine has CUDA or a GPU.
_TELLTALES = ("nvcc", "nvidia-smi")
_NO_CUDA_PACKAGES = ("CMAKE_DISABLE_FIND_PACKAGE_CUDA", "CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit")
# CMake looks beyond PATH. It does the globbing itself, since a container has other folders.
_HIDE_TOOLKITS = """\
file(GLOB _wheelmill_found /bin/nvcc /usr/bin/nvcc /usr/local/bin/nvcc /opt/bin/nvcc
  /usr/local/cuda*/bin/nvcc /opt/cuda*/bin/nvcc /usr/lib/cuda/bin/nvcc)
list(TRANSFORM _wheelmill_found REPLACE "/nvcc$" "")
list(APPEND CMAKE_SYSTEM_IGNORE_PATH ${_wheelmill_found})
"""
_DROP_TORCH_CUDA = """
if(TORCH_CUDA_LIBRARIES)
  list(REMOVE_ITEM TORCH_LIBRARIES ${TORCH_CUDA_LIBRARIES})
endif()
unset(TORCH_CUDA_LIBRARIES)
unset(CAFFE2_USE_CUDA)
set_property(TARGET torch PROPERTY INTERFACE_LINK_LIBRARIES torch_cpu_library)
"""


def path_without_cuda(path: str, links: Path) -> str:
    """A folder like /usr/bin cannot be left out, so links to its other programs replace it."""
    if sys.platform == "win32":  # Windows' own folder holds the driver's nvidia-smi, and must stay
        kept = (each for each in path.split(os.pathsep) if not Path(each, "nvcc.exe").is_file())
        return os.pathsep.join(kept)
    if not any(shutil.which(name, path=path) for name in _TELLTALES):
        return path
    folders = path.split(os.pathsep)
    links.mkdir(exist_ok=True)
    for program in (program for folder in folders for program in Path(folder).glob("*")):
        if program.name not in _TELLTALES and not (links / program.name).is_symlink():
            (links / program.name).symlink_to(program)
    return str(links)


def cmake_without_cuda(torch: Path | None, home: Path) -> list[str]:
    """Lines for the toolchain file. `torch` is its site-packages."""
    lines = [*(f"set({name} ON)" for name in _NO_CUDA_PACKAGES), *_HIDE_TOOLKITS.splitlines()]
    if torch and any(torch.glob("torch/lib/*torch_cuda.*")):
        config = _torch_config(torch / "torch", home / "torch")
        # As variables, these outrank the folder that the project asks torch for.
        lines += (f'set({name}_DIR "{(config / name).as_posix()}")' for name in ("Torch", "Caffe2"))
    return lines


def _torch_config(torch: Path, copy: Path) -> Path:
    """find_package(Torch) of a CUDA torch demands a toolkit, and links CUDA. This copy does not."""
    config = copy / "share/cmake"
    shutil.copytree(torch / "share/cmake", config)
    for name in ("include", "lib"):
        if sys.platform == "win32":
            shutil.copytree(torch / name, copy / name, copy_function=os.link)
        else:
            (copy / name).symlink_to(torch / name)
    write_text(config / "Caffe2/public/cuda.cmake", "set(CAFFE2_USE_CUDA ON)\n")
    main = config / "Torch/TorchConfig.cmake"
    write_text(main, main.read_text(encoding="utf-8") + _DROP_TORCH_CUDA)
    return config
