"""Stands in for cudafe++, so that a source gets the same names each time that it is compiled.

nvcc names what is private to a source after the source's first external symbol. One with none, as
when it only instantiates templates, gets a time and a process id. Here it gets a hash instead.
"""

import hashlib
import re
import subprocess
import sys

_MAKE, _FILE = "--gen_module_id_file", "--module_id_file_name"


def main() -> None:
    command = sys.argv[1:]
    with subprocess.Popen(command, close_fds=False) as first:
        status = first.wait()
    if status or _MAKE not in command or _FILE not in command:
        sys.exit(status if status >= 0 else 128 - status)
    path = command[command.index(_FILE) + 1]
    with open(path, "rb") as file:
        by_chance = re.fullmatch(rb"(.*_)[0-9a-f]{8}_%d(\s*)" % first.pid, file.read())
    if not by_chance:
        return
    # The lines with a # say where the headers lie, which differs from machine to machine.
    with open(command[-1], "rb") as file:
        text = b"".join(line for line in file if line.strip() and not line.startswith(b"#"))
    with open(path, "wb") as file:
        file.write(by_chance[1] + hashlib.sha256(text).hexdigest()[:8].encode() + by_chance[2])
    # It now reads the name from that file. Its warnings have been shown already.
    again = subprocess.run([word for word in command if word != _MAKE], capture_output=True)
    sys.stderr.buffer.write(again.stderr if again.returncode else b"")
    sys.exit(bool(again.returncode))
