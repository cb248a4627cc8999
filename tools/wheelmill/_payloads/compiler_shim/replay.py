"""List a build's compiles, and run some of them again after it, as a shard does.

Then they can start with the dearest and use every core, whatever the build's own order is.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from . import headers, running
from .arguments import Call
from .rehearsal import mark_of
from .shared import LISTED, SHARE_FAILED, Config, project_path, read_config, report

FOLDER = "calls"  # in the work folder
_THREADS, _PRIVATE = "WHEELMILL_REPLAY_THREADS", "WHEELMILL_REPLAY_PRIVATE"


def as_private(variables: dict[str, str]) -> dict[str, str]:
    """A setting that keeps these values off the disk. The replay must be given them again."""
    return {_PRIVATE: " ".join(map(_digest, variables.items()))}


def _digest(variable: tuple[str, str]) -> str:
    return hashlib.sha256(repr(variable).encode()).hexdigest()[:16]


def note(call: Call, identity: str, env: dict[str, str], config: Config) -> None:
    files = [os.path.abspath(p) for p in headers.own_files(call, config) if os.path.isfile(p)]
    sizes = {project_path(path, config): os.path.getsize(path) for path in files}
    facts = [identity, running.gpu_count(call), running.can_be_cached(call), sorted(sizes.items())]
    report(config, LISTED, json.dumps(facts))
    os.makedirs(f"{config['work']}/{FOLDER}", mode=0o700, exist_ok=True)
    private = env.pop(_PRIVATE, "").split()
    shown = {name: None if _digest((name, text)) in private else text for name, text in env.items()}
    with open(_path_of(identity, config), "w", encoding="utf-8") as file:
        json.dump({"args": sys.argv, "cwd": os.getcwd(), "env": shown, "ages": _ages(files)}, file)


def _ages(files: Iterable[str]) -> dict[str, int]:
    return {path: os.stat(path).st_ctime_ns for path in files}


def _path_of(identity: str, config: Config) -> str:
    return f"{config['work']}/{FOLDER}/{mark_of(identity)}"


def threads_of_replay() -> int:
    """0 unless this call is being run again."""
    return int(os.environ.pop(_THREADS, 0))


def main() -> None:
    """Its argument is a file with each compile's threads, and the variables to change."""
    from concurrent.futures import ThreadPoolExecutor

    config = read_config()
    with open(sys.argv[1], encoding="utf-8") as file:
        threads, changed = json.load(file)

    def run(identity: str) -> None:
        # The build may since have deleted what it reads, or written another source in its place.
        with suppress(OSError, ValueError):
            with open(_path_of(identity, config), encoding="utf-8") as file:
                call: dict[str, Any] = json.load(file)
            env = {n: os.environ[n] if text is None else text for n, text in call["env"].items()}
            env |= changed | {_THREADS: str(threads[identity])}
            is_same = _ages(call["ages"]) == call["ages"]
            if is_same and not subprocess.call(call["args"], cwd=call["cwd"], env=env):
                return
        report(config, SHARE_FAILED, identity)

    with ThreadPoolExecutor(config["jobs"]) as pool:
        list(pool.map(run, threads))
