"""Stands for cmake on Windows, so that a script written for Visual Studio's generator gets Ninja.

MSBuild would call the compilers by their own paths, and so pass by wheelmill's.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

from .shared import become

_OTHER_MODES = ("-E", "-P", "--install", "--open", "--workflow", "--version", "--find-package")
_FOR_VISUAL_STUDIO = re.compile(
    r"-G=?Visual Studio.*|-[AT].*|-DCMAKE_GENERATOR_(PLATFORM|TOOLSET|INSTANCE)\b.*"
)
# Ninja's own are single letters, and its -v and -t take no colon.
_FOR_MSBUILD = re.compile(r"/.*|-(m|maxcpucount|nologo|\w+:.*)", re.IGNORECASE)


def _joined(words: Iterable[str]) -> Iterator[str]:
    """Each option with its value in one word."""
    rest = iter(words)
    for word in rest:
        if word in ("-G", "-A", "-T", "-D"):
            word += next(rest, "")
        elif word == "--config":
            word += "=" + next(rest, "")
        yield word


def for_ninja(words: list[str]) -> list[str]:
    if words[:1] == ["--build"]:
        own = words.index("--") if "--" in words else len(words)
        return [*words[:own], *(w for w in words[own:] if not _FOR_MSBUILD.fullmatch(w))]
    if any(word in _OTHER_MODES for word in words):
        return words
    return [word for word in _joined(words) if not _FOR_VISUAL_STUDIO.fullmatch(word)]


def type_to_set(words: list[str]) -> str | None:
    """Visual Studio takes the build's type from `--build`, and Ninja only as it is configured."""
    asked = [w.partition("=")[2] for w in _joined(words) if w.startswith("--config=")]
    if words[0] != "--build" or not asked or not os.path.isfile(f"{words[1]}/CMakeCache.txt"):
        return None
    with open(f"{words[1]}/CMakeCache.txt", encoding="utf-8", errors="replace") as file:
        cache = dict(re.findall(r"(?m)^(CMAKE_GENERATOR|CMAKE_BUILD_TYPE):\w+=(.*)", file.read()))
    is_set = cache.get("CMAKE_BUILD_TYPE", "").lower() == asked[-1].lower()
    return asked[-1] if cache.get("CMAKE_GENERATOR") == "Ninja" and not is_set else None


def main(cmake: str) -> None:
    words = sys.argv[1:]
    if words and (kind := type_to_set(words)):
        command = [cmake, f"-DCMAKE_BUILD_TYPE={kind}", words[1]]
        if status := subprocess.call(command, close_fds=False):
            sys.exit(status)
    become([cmake, *for_ninja(words)])
