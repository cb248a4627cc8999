"""What wheels are built for: GPUs, CUDA versions, platforms, Pythons, and the names for them."""
