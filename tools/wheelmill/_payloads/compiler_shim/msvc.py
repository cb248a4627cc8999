"""Read a call of MSVC's cl, link or lib, and stand in for those in a rehearsal.

The call is read only to learn what it makes. Its words are passed on as they were given.
"""

import codecs
import os
import re
import struct
import subprocess
from collections.abc import Iterator

from .arguments import INPUT, Call, Option, file_of_options
from .shared import Config, as_text

TOOLS = ("cl", "link", "lib")
GIVEN = "given"  # the option that holds all of its words
_WORD = re.compile(r'(?:\\\\|\\"|"(?:\\\\|\\"|[^"\n])*"?|[^\s"])+')
# Each has the name of gcc's option that means the same. Any other keeps its slash.
_OF_CL = {"c": "c", "LD": "shared", "LDd": "shared"} | dict.fromkeys(("E", "EP", "P", "Zs"), "E")
_OF_CL_WITH_VALUE = {
    **{"Fo": "object", "Fe": "program", "Tc": "source", "Tp": "source", "std:": "std"},
    **{"I": "I", "external:I": "isystem", "D": "D", "U": "U", "FI": "include"},
}
_OF_LINK = {"out": "o", "dll": "shared", "lib": "lib", "implib": "implib", "libpath": "L"}
_X86_64 = 0x8664


def read_call(tool: str, words: list[str], config: Config) -> Call:
    files: list[str] = []
    meant = _meant(words, files)
    found = list(_of_cl(meant) if tool == "cl" else _of_link(meant))
    found += [("lib", "")] if tool == "lib" else []
    read = Call(tool, tuple(Option(name, value, ()) for name, value in found), tuple(files))
    return read.having([*read.options, *_output_of(read), Option(GIVEN, "", tuple(words))])


def _meant(words: list[str], files: list[str], depth: int = 0) -> Iterator[str]:
    for word in words:
        if not word.startswith("@"):
            yield word
            continue
        files.append(word[1:])
        data = file_of_options(word[1:], depth)
        is_wide = data.startswith(codecs.BOM_UTF16_LE)
        text = data.decode("utf-16") if is_wide else as_text(data.removeprefix(codecs.BOM_UTF8))
        held = [re.sub(r'(\\*)"', _unquoted, each) for each in _WORD.findall(text)]
        yield from _meant(held, files, depth + 1)


def _unquoted(found: re.Match[str]) -> str:
    """Backslashes are escapes only before a quote."""
    pairs, is_escaped = divmod(len(found[1]), 2)
    return "\\" * pairs + '"' * is_escaped


def _of_cl(words: Iterator[str]) -> Iterator[tuple[str, str]]:
    for word in words:
        flag = word[1:]
        start = next((name for name in _OF_CL_WITH_VALUE if flag.startswith(name)), None)
        if not word.startswith(("/", "-")):
            yield INPUT, word
        elif flag == "link":
            yield from _of_link(words)
        elif not start:
            yield _OF_CL.get(flag, f"/{flag}"), ""
        else:
            name, value = _OF_CL_WITH_VALUE[start], flag.removeprefix(start)
            value = value.removeprefix(":") or next(words, "")
            if name == "source":
                yield from (("x", "c" if start == "Tc" else "c++"), (INPUT, value), ("x", "none"))
            else:
                yield name, value


def _of_link(words: Iterator[str]) -> Iterator[tuple[str, str]]:
    for word in words:
        name, _, value = word[1:].lower().partition(":")
        if word.startswith(("/", "-")):
            yield _OF_LINK.get(name, f"/{name}"), word[len(word) - len(value) :]
        else:
            yield INPUT, word


def _output_of(call: Call) -> list[Option]:
    """Where it names none, or only a folder, the first input gives the name."""
    if call.has("o") or not call.has(INPUT):
        return []
    given = call.last("object" if call.has("c") else "program") or ""
    is_folder = not given or given.endswith(("/", "\\"))
    if call.has("c") and is_folder:
        return [Option("odir", given, ())]
    stem = os.path.splitext(os.path.basename(call.values(INPUT)[0]))[0]
    path = given + stem if is_folder else given
    kinds = {"c": ".obj", "lib": ".lib", "shared": ".dll"}
    suffix = next((suffix for name, suffix in kinds.items() if call.has(name)), ".exe")
    return [Option("o", path if os.path.splitext(path)[1] else path + suffix, ())]


def preprocessing_steps(call: Call, config: Config) -> list[str]:
    """Command lines that print the source's text with no line marks, for the host and each GPU."""
    start = subprocess.list2cmdline([config["tools"]["cl"], "-EP"])
    if call.tool == "cl":
        return [f"{start} {subprocess.list2cmdline(call.words(config))}"]
    command = [config["tools"]["nvcc"], *call.words(config), "--dryrun"]
    done = subprocess.run(command, capture_output=True, check=False)
    steps = []
    for line in (done.stdout + done.stderr).decode("mbcs", "replace").splitlines():
        # The C++ standard stands before the output, and all other flags after it.
        found = re.fullmatch(r'#\$ cl\.exe (.*?)(> |-Fo)"[^"]*" (.*)', line)
        if found and (found[2] == "> ") == call.has_cuda:
            steps.append(f"{start} {found[1]}{found[3].replace(' -E ', ' ', 1)}")
    return steps


def write_placeholder(path: str, text: str) -> None:
    """An object with no sections, as CMake reads each to list a DLL's exports."""
    with open(path, "wb") as file:
        file.write(struct.pack("<H18x", _X86_64) + text.encode())
