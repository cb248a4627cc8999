"""Its library is for ctypes."""
