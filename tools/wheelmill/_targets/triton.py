"""What Triton's versions can do."""

from wheelmill._targets.cuda import Cuda

_OLDEST = "3.5"
# From this version on, its assembler for some GPUs is CUDA 13's, whose cubins need driver 580.
_FIRST_WITH_CUDA_13 = "3.7"


def triton_for(cuda: Cuda) -> str:
    """A requirement, for the versions whose cubins run on that toolkit's drivers."""
    return f"triton>={_OLDEST}" + (f",<{_FIRST_WITH_CUDA_13}" if cuda.major < 13 else "")
