"""Run one call of a compiler in its turn, through sccache if sound, and note what it read."""

import glob
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from . import cpu, host, reads, shared
from .arguments import INPUT, Call, Option, files_named_in
from .shared import ON_WINDOWS, TIMED, Config, is_scratch, project_path, report

Done = subprocess.CompletedProcess[bytes]
# sccache runs nvcc's steps itself, and keeps only the object.
_SIDE_OUTPUTS = ("keep", "save-temps", "time", "fdevice-time-trace", "odir")
_READ_IN_ANY_SPELLING = (INPUT, "I", "isystem", "t")
_READ_AS_GCCS = ("o", "MF", "MT", "include", "D", "U", "x")
CALLERS = "WHEELMILL_CALLERS"  # the file in which each call of a compiler notes who made it
_LARGEST_FILE_OF_OPTIONS = 1 << 16
# In the journal, and never in the record: it depends on the machine, and on chance.
HELD = "held"
UNDER_MAKE = "under-make"  # in the journal, if make ran a compiler
# nvcc runs its steps through a shell, which expands these, and sccache does not. On Windows,
# sccache also reads quotes and backslashes in its own way, so only plain macros are safe.
_FOR_THE_SHELL = r"[^\w=+\-.,:/()]" if ON_WINDOWS else "[$`]"


def run(call: Call, config: Config) -> Done:
    """What a compile prints is held back, as it may be tried again."""
    if "MAKELEVEL" in os.environ:
        report(config, UNDER_MAKE, "")
    if not _needs_a_slot(call, config):
        return _run(call, config, 1)
    wanted = _compilers_in(call, config)
    with _slots(wanted, config) as count:
        return _run(_with_threads(call, count), config, count)


def run_now(threads: int, call: Call, config: Config) -> Done:
    """With no wait for a slot. Its time counts as one core's, since its threads share them."""
    return _run(_with_threads(call, threads), config, 1)


def _with_threads(call: Call, count: int) -> Call:
    if call.tool != "nvcc" or not (call.has("t") or count > 1):
        return call
    # Always in the one spelling that sccache leaves out of its key.
    threads = Option("t", str(count), ("--threads", str(count)))
    return call.having([*call.without("t").options, threads])


def _needs_a_slot(call: Call, config: Config) -> bool:
    """Not one that a call with a slot may be waiting for: its child, or the other end of a pipe."""
    streams = (path for path in call.values(INPUT) if path == "-" or os.path.exists(path))
    is_piped = call.phase == "text" or not all(map(os.path.isfile, streams))
    return "jobs" not in config["off"] and not is_piped and host.STEPS not in os.environ


def _compilers_in(call: Call, config: Config) -> int:
    """nvcc's --threads runs one for each GPU at once. With 0 it takes as many as there are CPUs."""
    threads = call.last("t") if call.tool == "nvcc" and call.has_cuda else None
    if not threads or not threads.isdigit():
        return 1
    gpus = len(call.values("gencode")) or len(config["codes"])
    return max(1, min(int(threads) or os.cpu_count() or 1, gpus))


@contextmanager
def _slots(wanted: int, config: Config) -> Iterator[int]:
    """Wait for one of the build's slots, and take up to `wanted` of those that are then free."""
    # A call that sccache itself started must not wait for those that wait for sccache.
    folder = f"{config['work']}/slots/{'cached' if config['sccache'] else 'direct'}"
    os.makedirs(folder, exist_ok=True)
    with ExitStack() as held:

        def take(number: int) -> bool:
            file = open(f"{folder}/{number}", "ab")  # noqa: SIM115
            if not shared.try_to_lock(file):
                file.close()
                return False
            held.enter_context(file)
            return True

        # Only the call at the head of the queue looks for a slot.
        with shared.locked(f"{folder}/queue"):
            count, is_noted = 0, False
            while not count:
                for number in range(config["jobs"]):
                    count += count < wanted and take(number)
                if count < wanted and not is_noted:
                    report(config, HELD, str(config["jobs"]))
                    is_noted = True
                if not count:
                    time.sleep(shared.SECONDS_BETWEEN_LOOKS)
        yield count


def _run(call: Call, config: Config, jobs: int) -> Done:
    program = f"{host.folder_of(config)}/{call.tool}"
    if ON_WINDOWS:
        program = f"{program}.exe" if call.tool == "nvcc" else config["tools"][call.tool]
    if config["sccache"] and can_be_cached(call):
        started = time.monotonic()
        with watched(call, config, is_cached=True) as (env, folder):
            command = [config["sccache"], program, *_as_sccache_reads(call, config).words(config)]
            env = _for_sccache(env, call, config) | {CALLERS: f"{folder}/callers"}
            pipe = subprocess.PIPE
            client = subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, close_fds=False)
            said = client.communicate()
            # The client runs a call itself if the server will not keep it. And the assembler,
            # which leaves its rules here, does not run for an object from the cache.
            is_kept = str(client.pid) not in reads.text_of(env[CALLERS]).split()
            is_hit = is_kept and not (ON_WINDOWS or glob.glob(f"{folder}/*.as.*"))
            if _gets_our_rules(call) and not client.returncode:
                reads.write_make_rules(call, reads.text_of(f"{folder}/{host.READ}").splitlines())
        # A failure may be sccache's own, so the compiler is then asked directly.
        if not client.returncode:
            seconds = None if is_hit else (time.monotonic() - started) * jobs
            _report_time(call, seconds, is_kept, config)
            return Done(command, 0, *said)
    started, is_compile = time.monotonic(), bool(call.sources) and call.phase != "text"
    with watched(call, config, is_cached=False) as (env, _):
        command = [config["tools"][call.tool] if ON_WINDOWS else program, *call.words(config)]
        done = subprocess.run(command, env=env, capture_output=is_compile, close_fds=False)
    if is_compile and not done.returncode:
        _report_time(call, (time.monotonic() - started) * jobs, False, config)
    return done


def _as_sccache_reads(call: Call, config: Config) -> Call:
    """It knows few of nvcc's options. It takes the value of any other for a second source, and
    then keeps nothing. A short name it may take for one of gcc's, such as -o, with a value."""
    if call.tool != "nvcc":
        return call
    options = config["nvcc_options"].items()
    long = {name: spelling for spelling, (name, _) in options if spelling.startswith("--")}

    def spelled(given: Option) -> Option:
        if given.is_in_file or not given.value or given.name in _READ_IN_ANY_SPELLING:
            return given
        if given.name in _READ_AS_GCCS:
            return given._replace(words=(f"-{given.name}", given.value))
        flag = long.get(given.name) or given.words[0].partition("=")[0]
        return given._replace(words=(f"{flag}={given.value}",))

    rules = ("MD", "MMD", "MF", "MT", "MP") if _gets_our_rules(call) else ()
    return call.having(map(spelled, call.without(*rules).options))


def _gets_our_rules(call: Call) -> bool:
    """For these sccache would preprocess all once more. gcc's steps note what they read anyway."""
    return call.tool == "nvcc" and call.has("MD", "MMD") and not ON_WINDOWS


def can_be_cached(call: Call) -> bool:
    has_lto = call.has("dlto", "lto") or "lto_" in str(call.values("gencode") + call.values("arch"))
    has_more_outputs = has_lto or call.has(*_SIDE_OUTPUTS)
    given = [each.value for each in call.without("Xlinker", "L").options]
    if ON_WINDOWS:  # a path is the same with either slash
        given = [*call.values("D"), *(v for v in call.values("Xcompiler") if re.search("[-/]D", v))]
    is_respelled = any(re.search(_FOR_THE_SHELL, text) for text in given)
    needs_nvcc = call.tool == "nvcc" and (has_more_outputs or is_respelled)
    has_place = os.path.isdir(os.path.dirname(call.last("MF") or "") or ".")
    return call.phase == "object" and len(call.sources) == 1 and has_place and not needs_nvcc


def gpu_count(call: Call) -> int:
    """How often nvcc compiles its device code. 0 for a source that has none."""
    arches = {text.split(",")[0] for text in call.values("gencode")}
    return max(1, len(arches)) if call.has_cuda else 0


def _report_time(call: Call, seconds: float | None, is_kept: bool, config: Config) -> None:
    if not all(is_scratch(source, config) for source in call.sources):
        names = (project_path(call.sources[0], config), project_path(call.output, config))
        report(config, TIMED, json.dumps([*names, seconds, gpu_count(call), is_kept]))


@contextmanager
def watched(call: Call, config: Config, is_cached: bool) -> Iterator[tuple[dict[str, str], str]]:
    """The environment in which the call's steps note what they read, and a folder for them."""
    with tempfile.TemporaryDirectory(dir=f"{config['work']}/tmp") as folder:
        started = os.stat(folder).st_ctime_ns
        steps: host.Steps = {"folder": folder, "sources": call.sources, "is_cached": is_cached}
        yield os.environ | {host.STEPS: json.dumps(steps)}, folder
        if ON_WINDOWS:  # MSVC's steps note nothing, and a part of the list would pass for all
            return
        read = reads.text_of(f"{folder}/{host.READ}").splitlines()
        reads.report_read({*read, *call.named_files, *call.option_files}, started, config)
        if call.phase == "object" and not all(is_scratch(s, config) for s in call.sources):
            reads.report_generated(read, config)


def _for_sccache(env: dict[str, str], call: Call, config: Config) -> dict[str, str]:
    # In its direct mode it would not preprocess, and so not learn what was read.
    env = env | {"SCCACHE_DIRECT": "false", "SCCACHE_RECACHE": "1"}
    if ON_WINDOWS:
        env["SCCACHE_SERVER_PORT"] = env[shared.SCCACHE_PORT]
    if not config["is_clean"]:
        del env["SCCACHE_RECACHE"]
    named = [path for path in call.named_files if path not in call.sources]
    # One of them may be a file of options that names more.
    small = (path for path in named if os.path.getsize(path) < _LARGEST_FILE_OF_OPTIONS)
    hashes = map(reads.sha256_of, [*named, *files_named_in(map(reads.text_of, small))])
    # The baseline is added behind sccache's back.
    unseen = filter(None, [*hashes, *call.variables, cpu.baseline_of(config)])
    return env | {"SCCACHE_C_CUSTOM_CACHE_BUSTER": " ".join(unseen)}
