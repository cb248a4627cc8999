import ctypes
from pathlib import Path

library = ctypes.CDLL(str(Path(__file__).with_name("libeither.so")))
assert library.count_threads(3) == 3
