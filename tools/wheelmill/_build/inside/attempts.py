"""Run one call of a compiler in the way that shares the most, and fall back where that fails."""

import json
import os
import re
import subprocess
import sys
import tempfile

from . import host, reads
from .arguments import expanded, named_files
from .shared import Config

_WARNING = re.compile(r"-W[a-z][a-z+-]+")


def run(command: list[str], source: str | None, is_nvcc: bool, config: Config) -> int:
    """`source` is set for the compile of one file."""
    is_cached = command[0] == config["sccache"]
    words, option_files = expanded(command[1 + is_cached :])
    named = named_files([word for word in words if not word.startswith("-ccbin=")])
    is_shared = source and not source.endswith(".c") and "python-headers" not in config["off"]
    # With -Werror, they decide whether there is an object at all.
    is_strict = is_nvcc or not source or any(word.startswith("-Werror") for word in words)
    pairs = list(zip(["", *command], command, strict=False))
    warnings = [w for flag, w in pairs if _WARNING.fullmatch(w) and flag[:2] != "-X"]
    call: host.Call = {
        "folder": "",
        "source": source and os.path.realpath(source),
        "is_nvcc": is_nvcc,
        "is_cached": is_cached,
        "python_free": [host.HOST, host.DEVICE] if is_shared else [],
        "warnings": [] if is_strict else warnings,
    }
    command = [word for word in command if word not in call["warnings"]]
    others = [path for path in named if path != source]
    env = _sccache_env(others, config) if is_cached else dict(os.environ)
    while True:
        with tempfile.TemporaryDirectory(dir=f"{config['work']}/tmp") as folder:
            call["folder"], started = folder, os.stat(folder).st_ctime_ns
            env[host.CALL] = json.dumps(call)
            done = subprocess.run(command, env=env, capture_output=bool(source), close_fds=False)
            if done.returncode and (reason := _step_back(call)):
                _say(source, reason)
                command = command[1:] if is_cached and not call["is_cached"] else command
                is_cached = call["is_cached"]
                continue
            for reason in sorted(set(_lines(call, host.WHY_WHOLE))):
                _say(source, reason)
            read = {*_lines(call, host.READ), *named, *option_files}
            reads.report_outside(read, started, config)
            reads.refuse_stand_ins(read, config)
        sys.stdout.buffer.write(done.stdout or b"")
        sys.stderr.buffer.write(done.stderr or b"")
        return done.returncode if done.returncode >= 0 else 128 - done.returncode


def _sccache_env(named: list[str], config: Config) -> dict[str, str]:
    # In its direct mode it would not preprocess, and so not learn what was read.
    env = os.environ | {"SCCACHE_DIRECT": "false", "SCCACHE_RECACHE": "1"}
    if not config["is_clean"]:
        del env["SCCACHE_RECACHE"]
    if named:
        # A file of options may name more.
        nested = named_files(expanded([f"@{path}" for path in named if _is_small(path)])[0])
        hashes = map(reads.sha256_of, [*named, *nested])
        env["SCCACHE_C_CUSTOM_CACHE_BUSTER"] = " ".join(hashes)
    return env


def _is_small(path: str) -> bool:
    return os.path.getsize(path) < 1 << 16


def _step_back(call: host.Call) -> str | None:
    """Give up what may have made the compile fail, and say what that was."""
    if reasons := _lines(call, host.UNCACHEABLE):
        call["is_cached"] = False
        return reasons[0]
    for half in call["python_free"]:
        if os.path.exists(f"{call['folder']}/{half}"):
            call["python_free"].remove(half)
            return f"it is tried again with Python's headers in its {half} code, as it failed"
    return None


def _lines(call: host.Call, name: str) -> list[str]:
    if not os.path.exists(path := f"{call['folder']}/{name}"):
        return []
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).splitlines()


def _say(source: str | None, text: str) -> None:
    print(f"wheelmill: {source}: {text}.", file=sys.stderr, flush=True)
