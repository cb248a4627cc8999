"""The Triton back end. Only `kernels` and `small_steps` import Triton itself."""
