"""Lists nvcc's steps in the form that sccache can follow.

sccache does not call nvcc to compile. It runs the steps that `nvcc --dryrun` lists, one by one.
"""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

from .shared import as_bytes, as_text, become

_CICC = re.compile(r"#\$ \S*cicc\b")
_PTXAS = "#$ ptxas "
_FLAGS_AFTER_INPUT = re.compile(r'( "[^"]*\.ii")((?: +-\S+)+)( +-o )')


def for_sccache(steps: Iterable[str]) -> Iterator[str]:
    making_ptx, is_assembled = "", False
    for step in steps:
        if _CICC.match(step):
            # It takes the word before -o for the input. From CUDA 13.3 on, flags stand there.
            step = _FLAGS_AFTER_INPUT.sub(r"\2\1\3", step)
            making_ptx, is_assembled = step, False
        elif step.startswith(_PTXAS):
            if " -o " not in step:
                continue  # This one only checks the PTX, and sccache would look for its cubin.
            if is_assembled:
                # It skips a ptxas that does not follow a cicc, as when one PTX serves two GPUs.
                # The second cicc is a cache hit.
                yield making_ptx
            is_assembled = True
        yield step


def main(*program: str) -> None:
    """On Windows it stands for the nvcc that it is given, in whatever sccache asks of that."""
    command = [*program, *sys.argv[1:]]
    if "--dryrun" not in command:
        become(command)
    listed = subprocess.run(command, capture_output=True, check=False)
    for said, stream in ((listed.stdout, sys.stdout), (listed.stderr, sys.stderr)):
        stream.buffer.write(as_bytes("".join(for_sccache(as_text(said).splitlines(True)))))
    sys.exit(listed.returncode)
