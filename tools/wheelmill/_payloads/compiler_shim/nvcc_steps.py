"""Lists nvcc's steps in the form that sccache can follow.

sccache does not call nvcc to compile. It runs the steps that `nvcc --dryrun` lists, one by one.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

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


def main() -> None:
    listed = subprocess.run(sys.argv[1:], stderr=subprocess.PIPE, check=False)
    steps = for_sccache(os.fsdecode(listed.stderr).splitlines(keepends=True))
    sys.stderr.buffer.write(os.fsencode("".join(steps)))
    sys.exit(listed.returncode)
