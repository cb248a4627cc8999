"""Compile a package's Triton kernels with no GPU, and put them into its wheel."""
