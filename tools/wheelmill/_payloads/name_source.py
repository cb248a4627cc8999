"""CMake's CUDA launcher on Windows: `name_source.py ROOT NVCC ARGUMENTS...`

It names each source in its fatbin, where the gate reads it to match declared GPU exceptions.
"""

import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

if __name__ == "__main__":
    root, command = Path(sys.argv[1]).resolve(), sys.argv[2:]
    sources = [Path(word).resolve() for word in command if word.endswith(".cu")]
    if len(sources) == 1 and sources[0].is_relative_to(root):
        command.append(f"-Xfatbin=--ident={quote(sources[0].relative_to(root).as_posix())}")
    sys.exit(subprocess.call(command))
