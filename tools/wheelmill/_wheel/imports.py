"""Which top-level modules a distribution's dependencies bring, as far as names can tell."""

import re
import sys
from collections.abc import Iterable

# In some supported Python, though perhaps not in this one.
_OTHER_STANDARD_MODULES = (
    "aifc annotationlib asynchat asyncore audioop cgi cgitb chunk compression crypt distutils imp "
    "imghdr lib2to3 mailcap msilib nis nntplib ossaudiodev pipes profiling smtpd sndhdr spwd sunau "
    "telnetlib test uu xdrlib __main__"
)
STANDARD_MODULES = sys.stdlib_module_names | frozenset(_OTHER_STANDARD_MODULES.split())

# Distributions whose modules are all known, their own dependencies' included.
_ALL_MODULES_OF = {
    "torch": "torch torchgen functorch triton cuda nvidia filelock fsspec jinja2 markupsafe mpmath "
    "networkx setuptools sympy typing_extensions",
    "triton": "triton setuptools",
    "numpy": "numpy",
    "scipy": "scipy numpy",
    "einops": "einops",
    "ninja": "ninja",
    "packaging": "packaging",
    "pillow": "pil",
    "psutil": "psutil",
    "pyyaml": "yaml",
    "setuptools": "setuptools pkg_resources",
    "tqdm": "tqdm colorama",
    "typing-extensions": "typing_extensions",
}
_FAMILIAR_MODULES = frozenset(" ".join(_ALL_MODULES_OF.values()).split()) - {"cuda", "nvidia"}
_FAMILIAR_MODULES |= {
    "attr",
    "attrs",
    "cffi",
    "_cffi_backend",
    "click",
    "pydantic",
    "requests",
    "six",
}
_ALSO_BRINGS = {
    "attrs": "attr",
    "beautifulsoup4": "bs4",
    "nvidia-ml-py": "pynvml",
    "nvidia-ml-py3": "pynvml",
    "opencv-python": "cv2",
    "opencv-python-headless": "cv2",
    "protobuf": "google",
    "scikit-image": "skimage",
    "scikit-learn": "sklearn",
}
_NVIDIA_LIBRARY = re.compile(r"nvidia-(cuda-(runtime|nvrtc)|cublas|cudnn|nccl)(-cu\d+)?")


def is_provided(module: str, dependencies: Iterable[str]) -> bool:
    module = module.lower()
    word = module.strip("_").replace("_", "-")
    for name in dependencies:
        known = f"{_ALL_MODULES_OF.get(name, '')} {_ALSO_BRINGS.get(name, '')}".split()
        # python-dateutil, nvidia-cutlass-dsl, pyzmq, grpcio
        by_name = f"-{word}-" in f"-{name}-" or name in (f"py{word}", f"{word}io", f"{word}py")
        if module in known or (by_name and name not in _ALL_MODULES_OF):
            return True
    return False


def is_familiar(module: str) -> bool:
    """Whether it is known to load no libraries for others to use, or else just torch's."""
    return module in STANDARD_MODULES or module.lower() in _FAMILIAR_MODULES


def are_all_known(dependencies: Iterable[str]) -> bool:
    """Whether no module can arrive unseen, under another name or by a dependency's dependency."""
    return all(name in _ALL_MODULES_OF or _NVIDIA_LIBRARY.fullmatch(name) for name in dependencies)
