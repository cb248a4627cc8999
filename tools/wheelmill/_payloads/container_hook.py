"""Runs in the container as a script: `enter` before the build, and `leave` after it.

It uses the image's Python, so it imports nothing of wheelmill's. It answers in marked lines.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

WORK, SCCACHE = "WHEELMILL_WORK", "WHEELMILL_SCCACHE_PROGRAM"
ENTERED, NOTE, STATS = "wheelmill entered", "wheelmill note: ", "wheelmill stats: "
JOURNAL = "wheelmill journal: "
STORE = "/sccache"
STORE_SETTINGS = "sccache.json"  # in the work folder
SCCACHE_ENV = {
    "SCCACHE_DIR": STORE,
    # Not a port: with --network=host, that could be some other server's.
    "SCCACHE_SERVER_UDS": "/tmp/sccache.socket",
    "SCCACHE_IDLE_TIMEOUT": "0",
}
_LOCAL_SETTINGS = (*SCCACHE_ENV, "SCCACHE_CACHE_SIZE", "HOME", "PATH")
_PROJECT = Path("/project")


def enter() -> None:
    """Move cibuildwheel's copy of the work folder to the path that the compiler flags name."""
    work = Path(os.environ[WORK])
    work.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(_PROJECT, work)
    _PROJECT.symlink_to(work)
    print(ENTERED)
    env = json.loads((work / STORE_SETTINGS).read_bytes()) | dict(os.environ)
    (work / STORE_SETTINGS).unlink()
    if SCCACHE in env and (error := _start_sccache(env)):
        local = {name: env[name] for name in _LOCAL_SETTINGS if name in env}
        if local_error := _start_sccache(local):
            sys.exit(f"error: sccache did not start: {local_error}")
        print(f"{NOTE}The shared compile cache is off, and the local one is used. {error}")


def _start_sccache(env: dict[str, str]) -> str:
    """What went wrong, if anything did."""
    with tempfile.TemporaryFile("w+") as output:
        command = [os.environ[SCCACHE], "--start-server"]
        # With no umask, the user can delete what root wrote even if `leave` is never reached.
        status = subprocess.call(command, env=env, stdout=output, stderr=output, umask=0)
        output.seek(0)
        lines = [line for line in output.read().splitlines() if "error" in line]
    # The rest of sccache's message repeats the store's address, which may hold a password.
    return (lines or ["sccache failed"])[0].split(", context")[0] if status else ""


def leave() -> None:
    for journal in Path(os.environ[WORK]).glob("journal"):
        for line in sorted(set(journal.read_text(encoding="utf-8").splitlines())):
            print(JOURNAL + line)
    if program := os.environ.get(SCCACHE):
        stats = subprocess.check_output([program, "--show-stats", "--stats-format=json"], text=True)
        print(STATS + stats)
        # A graceful stop waits for the last results to reach the store.
        subprocess.run([program, "--stop-server"], stdout=subprocess.DEVNULL, check=True)
        owner = Path(STORE).stat()
        for path in Path(STORE).rglob("*"):
            os.lchown(path, owner.st_uid, owner.st_gid)


if __name__ == "__main__":
    {"enter": enter, "leave": leave}[sys.argv[1]]()
