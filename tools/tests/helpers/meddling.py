"""Run wheelmill, and have something happen at an exact moment of its work.

As a program, it takes a plan in JSON and then wheelmill's own arguments.
"""

import json
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest import mock

KILL = None
# Each moment is the first call of a function.
MOMENTS = {
    "the toolchain installs": "wheelmill._build.sources.sdist.build_venv",
    "the compile starts": "wheelmill._build.compile.runs.Runs._prepare",
    "the wheel is repaired": "wheelmill._build.compile.runs._repaired",
    "an entry is sealed": "wheelmill._base.cache._write_seal",
    "the wheel is stamped": "wheelmill._build.finish.finishing.stamp",
    "the gate's result is saved": "wheelmill._build.finish.finishing.save_evidence",
    "the lock is asked for": "wheelmill._release.indexing.locked",
    "the site's files are copied": "wheelmill._index.site.read_metadata",
    "the catalog is written": "wheelmill._index.site.write_text",
}


def meddled(folder, *arguments, at=None, do=KILL, without=None):
    """`do` is a command to run `at` that moment. `without` names a fix to take out."""
    plan = json.dumps({"at": at, "do": do and list(map(str, do)), "without": without})
    command = [sys.executable, __file__, plan, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    result.said = result.stdout + result.stderr
    return result


def _without_snapshot():
    """Builds read the checkout itself, and believe the hash that they took earlier."""
    from wheelmill._project import snapshot

    take = snapshot._of_checkout

    def live(folder, *arguments):
        taken = take(folder, *arguments)
        return replace(taken, folder=folder)

    def copy_unchecked(files, destination):
        for name in files.contents:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(files.folder / name, destination / name)

    snapshot._of_checkout, snapshot.Snapshot.copy_to = live, copy_unchecked


def _replacing(name, function):
    return lambda: mock.patch(name, function).start()


FIXES = {
    "snapshot": _without_snapshot,
    "seals": _replacing("wheelmill._base.cache._damaged_files", lambda seal: []),
    "setting aside": _replacing("wheelmill._build.finish.delivery.set_aside", lambda file: None),
    "standing evidence": _replacing("wheelmill._wheel.evidence.Evidence.omissions", lambda *_: []),
    "merging under the lock": _replacing("wheelmill._index.site.read_catalog", lambda site: None),
}


def _arrange(moment, command):
    original, is_due = pkgutil.resolve_name(MOMENTS[moment]), True

    def meddle(*arguments, **options):
        nonlocal is_due
        if is_due:
            is_due = False
            print(f"meddling as {moment}", file=sys.stderr, flush=True)
            if command is KILL:
                os.kill(os.getpid(), signal.SIGKILL)
            subprocess.run(command, check=True, capture_output=True)
        return original(*arguments, **options)

    mock.patch(MOMENTS[moment], meddle).start()


if __name__ == "__main__":
    sys.path.pop(0)  # the helpers' names would hide libraries
    from wheelmill._cli import main

    plan = json.loads(sys.argv[1])
    if plan["without"]:
        FIXES[plan["without"]]()
    if plan["at"]:
        _arrange(plan["at"], plan["do"])
    sys.exit(main(sys.argv[2:]))
