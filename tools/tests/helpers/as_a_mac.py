"""The real cibuildwheel's steps for macOS, run on another system, as a script.

Only what needs a Mac is replaced. The running Python stands in for python.org's, and a
delocate-wheel that notes its arguments in $MAC_NOTES stands in for the real one.
"""

import os
import runpy
import sys
from pathlib import Path

from cibuildwheel import venv
from cibuildwheel.platforms import macos
from cibuildwheel.util.cmd import call

DELOCATE = """#!/bin/sh
printf '%s\\n' "$DYLD_FALLBACK_LIBRARY_PATH" "$@" > "$MAC_NOTES/delocate"
cp "$6" "$4"
"""


def virtualenv(version, python, folder, *_, **__):
    """cibuildwheel would fetch virtualenv from GitHub."""
    call(python, "-m", "venv", folder)
    (stand_ins := folder / "stand-ins").mkdir()
    (stand_ins / "delocate-wheel").write_text(DELOCATE)
    (stand_ins / "delocate-wheel").chmod(0o755)
    env = venv.activate_virtualenv(folder)
    return env | {"PATH": f"{stand_ins}{os.pathsep}{env['PATH']}"}


def install(patch):
    patch(macos, "install_cpython", lambda *_: Path(sys.executable))
    patch(macos, "get_macos_version", lambda: (15, 0))
    patch(macos, "virtualenv", virtualenv)


if __name__ == "__main__":
    install(setattr)
    runpy.run_module("cibuildwheel", run_name="__main__")
