"""The things that wheelmill changes in a build unasked. `no-adjust` turns each off."""

from typing import Literal, get_args

Adjustment = Literal[
    "gpu-list",
    "torch-gpus",
    "cxx-standard",
    "native-cpu",
    "parallel",
    "compiler-cache",
    "force-build",
    "own-libraries",
    "early-stop",
    "from-tree",
    "torch-pin",
    "nvidia-libraries",
    "rpath",
    "hidden-archives",
    "python-headers",
    "slim-torch",
]
ADJUSTMENTS: tuple[Adjustment, ...] = get_args(Adjustment)
