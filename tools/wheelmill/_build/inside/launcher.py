"""Stands in for gcc, g++ and nvcc in a build, whatever its backend. It runs as a script.

It adds the flags that make the output the same in any folder, and sends the project's own
compiles through sccache. It imports little, as it runs once per file.
"""

import json
import os
import sys

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# CMake's probes live in folders with random names, so caching them would only count as misses.
_PROBE_FOLDERS = ("/CMakeScratch/", "/CMakeTmp/", "/CompilerId")
# nvcc's host compiler is ours. Dependency files cost a pass per target, and no build is resumed.
_DROPPED_WITH_VALUE = ("-ccbin", "--compiler-bindir", "-MF", "-MT", "--dependency-output")
_DROPPED = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_PLAIN = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-/")


def command_for(tool: str, arguments: list[str], config: dict[str, str]) -> list[str]:
    is_compile = "-c" in arguments or "-dc" in arguments
    name = _source_name(arguments, config["work"]) if is_compile else None
    # The later map wins, so the project's own folder comes last.
    maps = [
        f"-ffile-prefix-map={config['cache']}=/wheelmill",
        f"-ffile-prefix-map={config['work']}/src/=",
    ]
    flags = []
    if tool == "nvcc":
        arguments = _without_dropped_flags(arguments)
        flags = [f"-ccbin={config['g++']}"]
        if config["cross_runtime"]:
            flags.append(f"--target-directory={config['cuda_target']}")
            flags += [] if is_compile else [f"-L{config['cross_runtime']}"]
        if name:
            flags += [f"-Xcompiler={flag}" for flag in maps]
            # Anonymous namespaces are named after a hash of this path.
            flags += [f"-X{stage}=--orig_src_path_name={name}" for stage in ("cudafe", "cicc")]
            # Names the source in its fatbin, where the gate reads it.
            flags.append(f"-Xfatbin=--ident={name}")
            # Or else these namespaces hold the target list, and no target is shared between wheels.
            flags += ["-DTHRUST_DISABLE_ABI_NAMESPACE", "-DTHRUST_IGNORE_ABI_NAMESPACE_ERROR"]
            flags += ["-DCUB_DISABLE_NAMESPACE_MAGIC", "-DCUB_IGNORE_NAMESPACE_MAGIC_ERROR"]
    elif name:
        flags = maps
    cache = [config["sccache"]] if name and config["sccache"] else []
    return [*cache, config[tool], *flags, *arguments]


def _source_name(arguments: list[str], work: str) -> str | None:
    """The one source's path from the project's root, in characters that nvcc passes on whole."""
    sources = [word for word in arguments if word.endswith(_SOURCE_SUFFIXES) and word[0] != "-"]
    path = os.path.realpath(sources[0]) if len(sources) == 1 else ""
    if not path.startswith(f"{work}/") or any(folder in path for folder in _PROBE_FOLDERS):
        return None
    name = path.removeprefix(f"{work}/").removeprefix("src/")
    return "".join(chr(byte) if byte in _PLAIN else f"%{byte:02X}" for byte in os.fsencode(name))


def _without_dropped_flags(arguments: list[str]) -> list[str]:
    kept = []
    words = iter(arguments)
    for word in words:
        if word in _DROPPED_WITH_VALUE:
            next(words, None)
        elif word.split("=")[0] not in (*_DROPPED, *_DROPPED_WITH_VALUE):
            kept.append(word)
    return kept


if __name__ == "__main__":
    folder, called_as = os.path.split(sys.argv[0])
    with open(f"{folder}/launcher.json", encoding="utf-8") as file:  # noqa: PTH123
        settings = json.load(file)
    tool = {"cc": "gcc", "c++": "g++"}.get(called_as, called_as)
    command = command_for(tool, sys.argv[1:], settings)
    os.execv(command[0], command)
