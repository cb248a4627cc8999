"""Cut the wheel for some GPUs out of a wheel for more, with no compiler and no linker."""
