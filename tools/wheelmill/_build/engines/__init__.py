"""The cibuildwheel engine: a manylinux container on Linux, an installed toolkit on Windows."""
