import ctypes
from pathlib import Path

library = ctypes.CDLL(str(Path(__file__).with_name("scale.dll")))
library.zlib.restype = ctypes.c_char_p
