"""Stands in for nvcc and the host's compilers in a build, whatever its backend.

It holds each call to the wheel's GPUs, adds the flags that make the output the same in any folder,
and notes what came of it.
"""

import json
import os
import re
import subprocess
import sys
import time
import zlib
from functools import partial

from . import cpu, host, msvc, reads, rehearsal, replay, running, shared
from .arguments import INPUT, Call, NotUnderstoodError, Option, option, read_call
from .fingerprint import code_fingerprint
from .gpu_flags import Events, with_our_gpus
from .shared import ON_WINDOWS, Config, as_text, is_scratch, project_path, real_path, report

COMPILERS = {
    "gcc": "gcc",
    "cc": "gcc",
    "g++": "g++",
    "c++": "g++",
    "nvcc": "nvcc",
    "gfortran": "gfortran",
    **{name: name for name in msvc.TOOLS},
}
CACHES = ("sccache", "ccache")
_PLAIN = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-/")
_MAY_RUN_NVCC = re.compile(r"\.cu\b|CUDA_COMPILER_|bin[/\\]nvcc|-stamp[/\\]")
_MACROS = ("D", "U", "include")
_STANDARD = re.compile(r"(c|gnu)\+\+(\w\w)")
_STANDARD_YEARS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}
_DEFAULT_STANDARD = "c++14" if ON_WINDOWS else "gnu++17"


def adjusted(call: Call, config: Config, events: Events) -> Call:
    """What it changes of the project's wishes is added to `events`."""
    is_own = call.phase != "question" and not call.is_probe
    sources = call.sources if is_own else []
    # One call gives all its fatbins one label.
    name = label = "%20".join(_source_name(source, config) for source in sources) or None
    before, after, for_host = [], [], []
    if call.tool == "nvcc":
        if is_own and "gpu-list" not in config["off"] and not _tries_a_gpu(call, config):
            call, label = with_our_gpus(call, name, config, events)
        call = call.having([_host_compiler(call, config), *call.without("ccbin").options])
        if config["cross_runtime"]:
            before.append(f"--target-directory={config['cuda_target']}")
            before += [] if call.phase == "object" else [f"-L{config['cross_runtime']}"]
        # The gate reads this in the fatbin.
        before += [f"-Xfatbin=--ident={label}"] if label else []
    is_compile = bool(sources) or (is_own and call.phase == "header")
    if is_compile and "source-names" not in config["off"]:
        # The later map wins, so the project's own folder comes last.
        for_host += [
            f"-ffile-prefix-map={config['cache']}=/wheelmill",
            f"-ffile-prefix-map={config['project']}/=",
        ]
        call = call.having(_with_fixed_torch_path(each, config) for each in call.options)
        if len(sources) == 1 and call.tool == "nvcc":
            # Anonymous namespaces are named after a hash of this path.
            path = f"{_folder_for_macros(call, config)}{name}"
            before += [f"-X{stage}=--orig_src_path_name={path}" for stage in ("cudafe", "cicc")]
    if config["debug_symbols"]:
        stripping = (("-s",), ("-g0",), ("-Wl,--strip-all",))
        call = call.having(each for each in call.options if each.words not in stripping)
        for_host += ["-g"] if is_compile else []
        before += ["-lineinfo"] if sources and call.tool == "nvcc" else []
    if call.phase == "link":
        before += [f"-L{config['cxx_runtime']}"] if config["cxx_runtime"] else []
        after = [flag for flag in config["link_flags"] if flag not in call.words(config)]
    if call.tool == "nvcc":
        for_host = [f"-Xcompiler={flag}" for flag in for_host]
        after = [flag if flag.startswith("-L") else f"-Xcompiler={flag}" for flag in after]
    return call.having([*_flags([*before, *for_host]), *call.options, *_flags(after)])


def _host_compiler(call: Call, config: Config) -> Option:
    if ON_WINDOWS:  # it takes cl from PATH, and must not set up another toolset over that one
        return _flags(["--use-local-env"])[0]
    # CMake links CUDA code with the host compiler that it sees in a probe's verbose output.
    is_watched = call.is_probe and call.has("v")
    folder = f"{config['work']}/cuda/bin" if is_watched else host.folder_of(config)
    return option("ccbin", f"{folder}/g++")


def _folder_for_macros(call: Call, config: Config) -> str:
    """Relocatable code exports such names, so a source that is compiled twice needs two sets."""
    if not (call.has("dc") or call.last("rdc") == "true"):
        return ""
    macros = repr([(each.name, each.value) for each in call.options if each.name in _MACROS])
    return f"{zlib.crc32(macros.replace(config['cache'], '').encode()):08x}/"


def _tries_a_gpu(call: Call, config: Config) -> bool:
    """A script may ask nvcc whether it can compile for a GPU, and must get the true answer."""
    is_trial = call.output == os.devnull or all(is_scratch(path, config) for path in call.sources)
    is_named = call.has("gencode") or call.last("arch") not in (None, "native")
    return bool(call.sources) and is_trial and is_named and call.phase != "code"


def _flags(words: list[str]) -> list[Option]:
    return [Option("ours", "", (word,)) for word in words]


def _with_fixed_torch_path(given: Option, config: Config) -> Option:
    """sccache then knows a source again that another Python compiled, unless it has Python.h."""
    if given.name not in ("I", "isystem") or not config["torch"]:
        return given
    old, new = f"{config['torch']}/", f"{host.torch_link(config)}/"
    return given._replace(words=tuple(word.replace(old, new) for word in given.words))


def with_newer_standard(call: Call, config: Config) -> Call | None:
    """The call with the C++ standard that torch needs, if it has an older one."""
    needed = config["cxx_standard"]
    is_cxx = any(not source.endswith(".c") for source in call.sources)
    given = _STANDARD.fullmatch(call.last("std") or _DEFAULT_STANDARD)
    if not (needed and is_cxx and given) or "cxx-standard" in config["off"]:
        return None
    if _STANDARD_YEARS.get(given[2], int(given[2]) if given[2].isdigit() else 0) >= needed:
        return None
    if call.tool == "cl":
        return call.having([*call.options, *_flags([f"-std:c++{needed}"])])  # the last one counts
    dialect = "c" if call.tool == "nvcc" else given[1]
    return call.having([*call.without("std").options, option("std", f"{dialect}++{needed}")])


def _source_name(source: str, config: Config) -> str:
    """Its path from the project's root, in characters that nvcc passes on whole."""
    path = real_path(source)
    # The cache holds what build requirements bring, such as nanobind's own sources.
    folders = (config["project"], config["work"], config["cache"])
    folder = next((folder for folder in folders if path.startswith(f"{folder}/")), "")
    name = os.fsencode(path.removeprefix(f"{folder}/"))
    return "".join(chr(byte) if byte in _PLAIN else f"%{byte:02X}" for byte in name)


def _read_plan(call: Call, config: Config) -> None:
    """CMake and Meson have planned the whole build before they compile its first file."""
    if call.is_probe or not call.sources:
        return
    is_planned = call.phase == "object" and os.path.exists("build.ninja")
    if is_planned and shared.is_first_to(f"read-plan-{os.stat('build.ninja').st_ino}", config):
        for step in reads.text_of("build.ninja").split("\nbuild "):
            if re.match(r"\S*\.so\b", step):
                shared.report_links(step, config)
    if not shared.may_be_cpu_only(config):
        return
    if call.tool == "nvcc":
        shared.note_cuda_source(config)
    elif is_planned and _is_in_top_build(config):
        # An external project, which has stamp files, is planned only when its turn comes.
        if not _MAY_RUN_NVCC.search(reads.text_of("build.ninja")):
            sys.exit(shared.CPU_ONLY)
        shared.note_cuda_source(config)


def _is_in_top_build(config: Config) -> bool:
    """A setup.py may first build some dependency that has no CUDA code."""
    if real_path(".") == f"{config['work']}/build" or os.path.exists("meson-info"):
        return True
    if not os.path.exists("CMakeCache.txt"):
        return False
    with open("CMakeCache.txt", encoding="utf-8", errors="replace") as cache:
        return f"CMAKE_HOME_DIRECTORY:INTERNAL={config['project']}\n" in cache


def _is_run_by_sccache() -> bool:
    """A project found one by its path. Calling it again would wait for a turn that never comes."""
    with open(f"/proc/{os.getppid()}/comm", encoding="utf-8") as name:
        return name.read().strip() == "sccache"


def _answer_as_cache(called_as: str, words: list[str], config: Config) -> None:
    if not words or words[0].startswith("-"):
        print(f"{called_as}: wheelmill's own compile cache stands in")
        sys.exit(0)
    report(config, "compiler-cache", f"Passed over its {called_as}: wheelmill has a cache.")
    shared.become(words)


def _carry_out(asked: Call, call: Call, env: dict[str, str], config: Config) -> running.Done:
    is_rehearsed = bool(asked.sources or config["rehearsal"])
    is_rehearsed = is_rehearsed and rehearsal.is_rehearsed(asked, config)
    is_real_work, identity = is_rehearsed and asked.sources, rehearsal.identity_of(asked, config)
    if is_real_work:
        report(config, shared.CALLED, identity)
    if is_real_work and not ON_WINDOWS and config["rehearsal"] not in ("name", "headers"):
        cpu.report_features(asked, config)
    if asked.phase == "link" and asked.has("shared") and not is_scratch(asked.output, config):
        shared.report_links(" ".join(asked.words(config)), config)

    # A replay keeps to the job budget by itself.
    threads = replay.threads_of_replay()
    start = partial(running.run_now, threads) if threads else running.run

    def run(call: Call) -> running.Done:
        done = start(call, config)
        if done.returncode and is_real_work and (newer := with_newer_standard(call, config)):
            done = start(newer, config)
            if not done.returncode:
                text = f"Raised the standard to C++{config['cxx_standard']}, which torch needs."
                report(config, "cxx-standard", text)
        return done

    if not (config["rehearsal"] and is_rehearsed):
        return run(call)
    if is_real_work and (share := config["share"]):
        if threads or identity in share["needed"]:
            return run(call)
        replay.note(call, identity, env, config)
        if identity in share["own"] and (done := run(call)).returncode:
            report(config, shared.SHARE_FAILED, identity)
            return done
    elif is_real_work and rehearsal.is_on_trial(asked, config):
        if (done := run(call)).returncode:
            report(config, shared.TRIAL_FAILED, as_text(done.stderr or b""))
            return done
        report(config, shared.TRIED, project_path(asked.sources[0], config))
    elif rehearsal.comes_before_trial(config):
        return run(call)
    done = rehearsal.rehearse(call, identity, config)
    if done.returncode and is_real_work and (newer := with_newer_standard(call, config)):
        return rehearsal.rehearse(newer, identity, config)
    return done


def _report_outcome(call: Call, is_made: bool, config: Config) -> None:
    if call.phase == "text":
        return
    output, inputs = call.output, call.values(INPUT)
    names = [project_path(path, config) for path in (output, *inputs)]
    facts = {"output": names[0], "inputs": names[1:], "time": time.time_ns()}
    if is_made:
        report(config, shared.MADE, json.dumps(facts))
    elif not all(is_scratch(path, config) for path in inputs):
        report(config, shared.FAILED, json.dumps(facts | {"looks_like": _look_of(call, config)}))
    if not is_made or not os.path.isfile(output):
        return
    if call.phase == "link":
        with open(output, "rb") as file:
            report(config, shared.LINKED, code_fingerprint(file))
    is_real_cuda = call.has_cuda and call.phase in ("object", "link") and not config["rehearsal"]
    if is_real_cuda and rehearsal.NAMED_AFTER_GPUS.search(_symbols_of(call, config)):
        report(config, shared.NAMES_GPUS, project_path(call.sources[0], config))


def _symbols_of(call: Call, config: Config) -> bytes:
    if ON_WINDOWS:  # its bytes hold them, among more
        with open(call.output, "rb") as file:
            return file.read()
    nm = [f"{config['work']}/cuda/bin/nm", "-g", *(["-D"] * (call.phase == "link")), call.output]
    return subprocess.run(nm, capture_output=True).stdout


def _look_of(call: Call, config: Config) -> str:
    """What a call that failed seems to be: a probe, a part of a package, or either."""
    text = "".join(map(reads.text_of, call.sources))
    is_program = call.phase == "link" and not call.has("shared")
    if is_program or is_scratch(call.output, config) or rehearsal.HAS_MAIN.search(text):
        return "probe"
    return "part" if re.search(r"__global__|PyInit_|(PYBIND11|NB)_MODULE", text) else "either"


def main() -> None:
    config, called_as, words = shared.read_config(), shared.called_as(), sys.argv[1:]
    if called_as in CACHES:
        _answer_as_cache(called_as, words, config)
    if os.path.exists(f"{config['work']}/{shared.ASKED}"):
        sys.exit(shared.ASKS_FOR_A_GPU)  # the script went on without its answer
    if "cl" in config["tools"]:  # nvcc and cl look there for their steps, and not for the shim
        os.environ["PATH"] = f"{os.path.dirname(config['tools']['cl'])};{os.environ['PATH']}"
    elif config["sccache"] and _is_run_by_sccache():
        config["sccache"] = ""
    events: Events = []
    env = dict(os.environ)  # as it was given. Reading the call takes nvcc's variables out
    try:
        tool = COMPILERS[called_as]
        asked = (msvc.read_call if tool in msvc.TOOLS else read_call)(tool, words, config)
        _read_plan(asked, config)
        call = adjusted(asked, config, events)
        for kind, text in events:
            report(config, kind, text)
        if asked.phase == "question" or asked.is_probe:
            shared.become([config["tools"][tool], *cpu.for_our_cpus(call, config).words(config)])
        done = _carry_out(asked, call, env, config)
    except NotUnderstoodError as error:
        # In the journal too, since a script may take it for a probe's answer and go on.
        text = f"wheelmill cannot follow a call of {called_as}: {error}."
        report(config, shared.NOT_UNDERSTOOD, text)
        sys.exit(f"error: {text}")
    sys.stdout.buffer.write(done.stdout or b"")
    sys.stderr.buffer.write(done.stderr or b"")
    if done.returncode and all(is_scratch(path, config) for path in asked.sources):
        report(config, shared.PROBED, as_text(done.stderr or b""))
    _report_outcome(asked, not done.returncode, config)
    sys.exit(done.returncode if done.returncode >= 0 else 128 - done.returncode)
