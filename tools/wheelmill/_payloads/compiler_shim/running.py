"""Run one call of a compiler, through sccache where that is sound, and note what it read."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from . import host, reads
from .arguments import Call, files_named_in
from .shared import Config, is_scratch

Done = subprocess.CompletedProcess[bytes]
# sccache runs nvcc's steps itself, and keeps only the object.
_SIDE_OUTPUTS = ("keep", "save-temps", "time", "fdevice-time-trace")
_LARGEST_FILE_OF_OPTIONS = 1 << 16


def run(call: Call, config: Config) -> Done:
    """What a compile prints is held back, as it may be tried again."""
    is_compile = call.phase == "object" and len(call.sources) == 1
    command = [f"{host.folder_of(config)}/{call.tool}", *call.words(config)]
    if is_compile and config["sccache"] and not _has_more_outputs(call):
        with watched(call, config, is_cached=True) as (env, _):
            cached, env = [config["sccache"], *command], _for_sccache(env, call, config)
            done = subprocess.run(cached, env=env, capture_output=True, close_fds=False)
        # A failure may be sccache's own, so the compiler is asked directly.
        if not done.returncode:
            return done
    with watched(call, config, is_cached=False) as (env, _):
        is_held = bool(call.sources) and call.phase != "text"
        return subprocess.run(command, env=env, capture_output=is_held, close_fds=False)


def _has_more_outputs(call: Call) -> bool:
    has_lto = call.has("dlto", "lto") or "lto_" in str(call.values("gencode") + call.values("arch"))
    return call.tool == "nvcc" and (has_lto or call.has(*_SIDE_OUTPUTS))


@contextmanager
def watched(call: Call, config: Config, is_cached: bool) -> Iterator[tuple[dict[str, str], str]]:
    """The environment in which the call's steps note what they read, and a folder for them."""
    with tempfile.TemporaryDirectory(dir=f"{config['work']}/tmp") as folder:
        started = os.stat(folder).st_ctime_ns
        steps: host.Steps = {"folder": folder, "sources": call.sources, "is_cached": is_cached}
        yield os.environ | {host.STEPS: json.dumps(steps)}, folder
        read = reads.text_of(f"{folder}/{host.READ}").splitlines()
        reads.report_read({*read, *call.named_files, *call.option_files}, started, config)
        if call.phase == "object" and not all(is_scratch(s, config) for s in call.sources):
            reads.report_generated(read, config)


def _for_sccache(env: dict[str, str], call: Call, config: Config) -> dict[str, str]:
    # In its direct mode it would not preprocess, and so not learn what was read.
    env = env | {"SCCACHE_DIRECT": "false", "SCCACHE_RECACHE": "1"}
    if not config["is_clean"]:
        del env["SCCACHE_RECACHE"]
    named = [path for path in call.named_files if path not in call.sources]
    # One of them may be a file of options that names more.
    small = (path for path in named if os.path.getsize(path) < _LARGEST_FILE_OF_OPTIONS)
    hashes = map(reads.sha256_of, [*named, *files_named_in(map(reads.text_of, small))])
    return env | {"SCCACHE_C_CUSTOM_CACHE_BUSTER": " ".join([*hashes, *call.variables])}
