"""Stands in for gcc, g++ and nvcc in a build, whatever its backend.

It holds each call to the wheel's GPUs, adds the flags that make the output the same in any folder,
and sends the project's own compiles through sccache.
"""

import os
import re
import sys

from . import attempts, host, shared
from .arguments import COMPILE_FLAGS, expanded, linked_file, named_files
from .gpu_flags import Events, with_our_gpus
from .shared import Config

COMPILERS = {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++", "nvcc": "nvcc"}
CACHES = ("sccache", "ccache")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# Probes live in folders with random names, so caching them would only count as misses.
_PROBE_FOLDERS = ("/CMakeScratch/", "/CMakeTmp/", "/CompilerId", "/meson-private/")
# nvcc's host compiler is ours. Dependency files cost a pass per target, and no build is resumed.
_DROPPED_WITH_VALUE = ("-ccbin", "--compiler-bindir", "-MF", "-MT", "--dependency-output")
_DROPPED = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_PLAIN = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-/")
_CONDA_BUILD_MAP = "-fdebug-prefix-map=/home/conda/feedstock_root/"
_NATIVE = r"-m(?:arch|tune|cpu)=native\b"
_STANDARD = re.compile(r"(--?std=|)(c|gnu)\+\+(\w\w)")
_STANDARD_YEARS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}
_DEFAULT_STANDARD = 17


def command_for(tool: str, arguments: list[str], config: Config, events: Events) -> list[str]:
    """What it changes of the project's wishes is added to `events`."""
    is_compile = not COMPILE_FLAGS.isdisjoint(arguments)
    source = _only_source(arguments)
    name = _source_name(source, config) if source else None
    tools = config["tools"]
    if _makes_code(arguments):
        tools = tools | {gcc: f"{host.folder_of(config)}/{gcc}" for gcc in ("gcc", "g++")}
    # A probe is changed alike, so that it finds what the compile will. But that is no news.
    arguments = _adjusted(tool, arguments, name, config, [] if _is_probe(arguments) else events)
    # The later map wins, so the project's own folder comes last.
    host_flags = [
        f"-ffile-prefix-map={config['cache']}=/wheelmill",
        f"-ffile-prefix-map={config['project']}/=",
    ]
    if config["debug_symbols"]:
        host_flags.append("-g")
        arguments = [word for word in arguments if word not in ("-s", "-g0", "-Wl,--strip-all")]
    flags = host_flags if name else []
    if tool == "nvcc":
        arguments = _without_dropped_flags(arguments)
        # CMake links CUDA code with the host compiler that it sees in a probe's verbose output.
        is_asked = "-v" in arguments and _is_probe(arguments)
        ccbin = f"{config['work']}/cuda/bin/g++" if is_asked else tools["g++"]
        flags = [f"-ccbin={ccbin}", *_nvcc_flags(name, is_compile, host_flags, config)]
    if linked_file(arguments):
        # Not every build passes LDFLAGS on, and nvcc knows none of them.
        arguments = [*arguments, *(flag for flag in config["link_flags"] if flag not in arguments)]
        flags += ["-forward-unknown-to-host-compiler"] if tool == "nvcc" else []
    if name and config["sccache"]:
        return [config["sccache"], f"{host.folder_of(config)}/{tool}", *flags, *arguments]
    return [tools[tool], *flags, *arguments]


def _nvcc_flags(name: str | None, is_compile: bool, gcc: list[str], config: Config) -> list[str]:
    flags = []
    if config["cross_runtime"]:
        flags.append(f"--target-directory={config['cuda_target']}")
        flags += [] if is_compile else [f"-L{config['cross_runtime']}"]
    if name:
        flags += [f"-Xcompiler={flag}" for flag in gcc]
        flags += ["-lineinfo"] if config["debug_symbols"] else []
        # Anonymous namespaces are named after a hash of this path.
        flags += [f"-X{stage}=--orig_src_path_name={name}" for stage in ("cudafe", "cicc")]
        # Names the source in its fatbin, where the gate reads it.
        flags.append(f"-Xfatbin=--ident={name}")
        # Or else these namespaces hold the target list, and no target is shared between wheels.
        flags += ["-DTHRUST_DISABLE_ABI_NAMESPACE", "-DTHRUST_IGNORE_ABI_NAMESPACE_ERROR"]
        flags += ["-DCUB_DISABLE_NAMESPACE_MAGIC", "-DCUB_IGNORE_NAMESPACE_MAGIC_ERROR"]
    return flags


def _adjusted(
    tool: str, arguments: list[str], name: str | None, config: Config, events: Events
) -> list[str]:
    if "native-cpu" not in config["off"]:
        arguments = _without_native_cpu(arguments, events)
    standard = config["cxx_standard"]
    is_cxx = name and not name.endswith(".c")
    if standard and is_cxx and "cxx-standard" not in config["off"]:
        arguments = _with_standard(arguments, standard, events)
    if name and tool != "nvcc" and "python-headers" not in config["off"]:
        arguments = _alike_for_each_python(arguments)
    if tool == "nvcc" and "gpu-list" not in config["off"] and not _is_probe(arguments):
        arguments = with_our_gpus(arguments, name, config, events)
    return arguments


def _without_native_cpu(arguments: list[str], events: Events) -> list[str]:
    kept: list[str] = []
    for word in arguments:
        if not (found := re.search(_NATIVE, word)):
            kept.append(word)
            continue
        events.append(("native-cpu", f"Dropped {found[0]}, which serves only this machine's CPU."))
        # nvcc takes several host flags in one word.
        rest = re.sub(rf"{_NATIVE}[, ]?", "", word).rstrip(", ")
        if kept[-1:] in (["-Xcompiler"], ["--compiler-options"]) and not rest.strip("'\""):
            kept.pop()
        elif not re.fullmatch(r"(-Xcompiler=|--compiler-options=)?['\"]*", rest):
            kept.append(rest)
    return kept


def _with_standard(arguments: list[str], needed: int, events: Events) -> list[str]:
    """The old flag is replaced, since nvcc warns of two."""
    raised, is_given = [], False
    for before, word in zip(["", *arguments], arguments, strict=False):
        found = _STANDARD.fullmatch(word)
        if found and (found[1] or before in ("-std", "--std")):
            is_given = True
            if _STANDARD_YEARS.get(found[3], int(found[3]) if found[3].isdigit() else 0) < needed:
                word = f"{found[1]}{found[2]}++{needed}"
        raised.append(word)
    if not is_given and needed > _DEFAULT_STANDARD:
        raised.append(f"-std=c++{needed}")
    if raised != arguments:
        events.append(("cxx-standard", f"Raised the standard to C++{needed}, which torch needs."))
    return raised


def _is_probe(arguments: list[str]) -> bool:
    places = [f"{os.getcwd()}/", *(word for word in arguments if word.endswith(_SOURCE_SUFFIXES))]
    return any(folder in place for place in places for folder in _PROBE_FOLDERS)


def _makes_code(arguments: list[str]) -> bool:
    """A question, such as --version, names no file."""
    words, _ = expanded(arguments)
    has_file = "-o" in words or _only_source(arguments) or named_files(words)
    return bool(has_file) and not _is_probe(arguments)


def _only_source(arguments: list[str]) -> str | None:
    """What the call compiles, if that is one file of the project's."""
    sources = [word for word in arguments if word.endswith(_SOURCE_SUFFIXES) and word[0] != "-"]
    is_compile = not COMPILE_FLAGS.isdisjoint(arguments) and not _is_probe(arguments)
    return sources[0] if is_compile and len(sources) == 1 else None


def _source_name(source: str, config: Config) -> str:
    """Its path from the project's root, in characters that nvcc passes on whole."""
    path = os.path.realpath(source)
    # The cache holds what build requirements bring, such as nanobind's own sources.
    folders = (config["project"], config["work"], config["cache"], "")
    folder = next(folder for folder in folders if path.startswith(f"{folder}/"))
    name = os.fsencode(path.removeprefix(f"{folder}/"))
    return "".join(chr(byte) if byte in _PLAIN else f"%{byte:02X}" for byte in name)


def _alike_for_each_python(arguments: list[str]) -> list[str]:
    """setuptools passes on the flags that its Python was built with."""
    kept: list[str] = []
    for word in arguments:
        if word == "-fwrapv":
            # From 3.12 on it is this flag, which only adds that pointers wrap too. It then comes
            # before -DNDEBUG, and sccache's key holds their order.
            place = -1 if kept[-1:] == ["-DNDEBUG"] else len(kept)
            kept.insert(place, "-fno-strict-overflow")
        elif not word.startswith(_CONDA_BUILD_MAP):
            kept.append(word)
    return kept


def _without_dropped_flags(arguments: list[str]) -> list[str]:
    kept = []
    words = iter(arguments)
    for word in words:
        if word in _DROPPED_WITH_VALUE:
            next(words, None)
        elif word.split("=")[0] not in (*_DROPPED, *_DROPPED_WITH_VALUE):
            kept.append(word)
    return kept


def _stop_if_cpu_only(tool: str, arguments: list[str], config: Config) -> None:
    """CMake and Meson have planned the whole build before they compile its first file."""
    if _is_probe(arguments) or not shared.may_be_cpu_only(config):
        return
    if tool == "nvcc" and any(word.endswith(_SOURCE_SUFFIXES) for word in arguments):
        shared.note_cuda_source(config)
    elif "-c" in arguments and _is_in_top_build(config):
        with open("build.ninja", "rb") as file:
            # An external project, which has stamp files, is planned only when its turn comes.
            if re.search(rb"\.cu\b|CUDA_COMPILER_|bin/nvcc|-stamp/", file.read()):
                shared.note_cuda_source(config)
                return
        sys.exit(shared.CPU_ONLY)


def _is_in_top_build(config: Config) -> bool:
    """A setup.py may first build some dependency that has no CUDA code."""
    if not os.path.exists("build.ninja"):
        return False
    if os.getcwd() == f"{config['work']}/build" or os.path.exists("meson-info"):
        return True
    if not os.path.exists("CMakeCache.txt"):
        return False
    with open("CMakeCache.txt", encoding="utf-8", errors="replace") as cache:
        return f"CMAKE_HOME_DIRECTORY:INTERNAL={config['project']}\n" in cache


def _is_run_by_sccache() -> bool:
    """A project found one by its path. Calling it again would wait for a turn that never comes."""
    with open(f"/proc/{os.getppid()}/comm", encoding="utf-8") as name:
        return name.read().strip() == "sccache"


def _stand_in_for_cache(called_as: str, arguments: list[str], config: Config) -> None:
    if not arguments or arguments[0].startswith("-"):
        print(f"{called_as}: wheelmill's own compile cache stands in")
        sys.exit(0)
    shared.report(config, "compiler-cache", f"Passed over its {called_as}: wheelmill has a cache.")
    os.execvp(arguments[0], arguments)


def _report_link(output: str, config: Config) -> None:
    from .fingerprint import code_fingerprint

    if os.path.isfile(output):
        with open(output, "rb") as file:
            shared.report(config, shared.LINKED, code_fingerprint(file))


def main() -> None:
    config, called_as, arguments = shared.read_config(), os.path.basename(sys.argv[0]), sys.argv[1:]
    if called_as in CACHES:
        _stand_in_for_cache(called_as, arguments, config)
    tool = COMPILERS[called_as]
    _stop_if_cpu_only(tool, arguments, config)
    if config["sccache"] and _is_run_by_sccache():
        config["sccache"] = ""
    events: Events = []
    command = command_for(tool, arguments, config, events)
    for kind, text in events:
        shared.report(config, kind, text)
    if not _makes_code(arguments):
        os.execv(command[0], command)
    status = attempts.run(command, _only_source(arguments), tool == "nvcc", config)
    if not status and (output := linked_file(arguments)):
        _report_link(output, config)
    sys.exit(status)
