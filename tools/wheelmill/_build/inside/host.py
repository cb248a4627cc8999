"""Stands between sccache or nvcc and the real gcc, for each step of one call of the launcher.

It notes what the step read, and takes Python's declarations out of a source that uses none.
"""

import glob
import json
import os
import re
import subprocess
import sys
from typing import TypedDict

from . import python_free, reads
from .arguments import linked_file, value_of
from .shared import Config, read_config

CALL, ASSEMBLER_RULES = "WHEELMILL_CALL", "WHEELMILL_ASSEMBLER_RULES"
# What a step leaves in the call's folder. HOST and DEVICE say that such a pass lost its Python.
HOST, DEVICE, READ, WHY_WHOLE, UNCACHEABLE = "host", "device", "read", "why-whole", "uncacheable"
_SHADOWED = os.fsencode(python_free.SHADOWS)


class Call(TypedDict):
    folder: str
    source: str | None  # its real path
    is_nvcc: bool
    is_cached: bool
    python_free: list[str]  # which of HOST and DEVICE to try without Python
    warnings: list[str]  # flags that change no object, and so are kept from sccache's key


def folder_of(config: Config) -> str:
    """Where it is installed as gcc and g++, beside the stand-ins for nvcc and the assembler."""
    return f"{config['work']}/cuda/host"


class Step:
    def __init__(self, compiler: str, call: Call, config: Config) -> None:
        self._compiler, self._call, self._config = compiler, call, config
        self._rules = self._path(str(os.getpid()))

    def run(self, arguments: list[str]) -> int:
        # -MMD leaves out whatever -isystem leads to.
        arguments = ["-MD" if word == "-MMD" else word for word in arguments]
        arguments = [*self._call["warnings"], *arguments]
        sites = python_free.site_packages_pattern(self._config).findall(" ".join(arguments))
        for site in sorted({*sites, *self._config["torch_folders"]}):
            arguments.append(f"-ffile-prefix-map={site}={python_free.COMMON_SITE_PACKAGES}")
        output = value_of("-o", arguments)
        if "-MD" in arguments and output and not any(w.startswith("-MF") for w in arguments):
            arguments += ["-MF", f"{os.path.splitext(output)[0]}.d"]
        source = next(filter(self._is_source, arguments), None)
        # Of nvcc's steps, only those that preprocess into a file lead to code.
        is_tried = source and (not self._call["is_nvcc"] or ("-E" in arguments and output))
        path = self._python_free(arguments) if is_tried else None
        if not path:
            return self._spawn(arguments).returncode
        if "-E" not in arguments:
            at = arguments.index(str(source))
            arguments[at : at + 1] = ["-x", "c++-cpp-output", path]
            return self._spawn(arguments).returncode
        with open(path, "rb") as text, open(output or sys.stdout.fileno(), "wb") as file:
            file.write(text.read())
        return 0

    def _is_source(self, word: str) -> bool:
        source = self._call["source"]
        return bool(source) and word[:1] != "-" and os.path.realpath(word) == source

    def _python_free(self, arguments: list[str]) -> str | None:
        """A file with the text to compile, unless the source is to be compiled as it is."""
        is_device = any(word.startswith("-D__CUDA_ARCH__=") for word in arguments)
        half, config = DEVICE if is_device else HOST, self._config
        if half not in self._call["python_free"]:
            return None
        # What sccache has hashed is what gets compiled.
        path = f"{self._rules}.ii" if self._call["is_nvcc"] else self._path("hashed.ii")
        if os.path.exists(path):
            return path if os.path.getsize(path) else None
        pairs = zip(["", *arguments], arguments, strict=False)
        flags = [
            word for before, word in pairs if word not in ("-c", "-P", "-o") and before != "-o"
        ]
        done = self._spawn([f"-I{python_free.SHADOWS}", *flags, "-E"], is_captured=True)
        text = None
        try:
            if not done.returncode:
                text = python_free.without_python(done.stdout.decode("latin-1"), config, is_device)
        except python_free.NeedsPythonError as error:
            self._append(WHY_WHOLE, f"its {half} code is compiled for each Python, as {error}\n")
        if text:
            self._append(half, "")
        elif not done.returncode and self._call["is_nvcc"] and _SHADOWED not in done.stdout:
            text = done.stdout.decode("latin-1")  # just what nvcc asked for
        if text:
            sys.stderr.buffer.write(done.stderr)
        with open(path, "wb") as file:
            file.write((text or "").encode("latin-1"))
        return path if text else None

    def _spawn(
        self, arguments: list[str], is_captured: bool = False
    ) -> "subprocess.CompletedProcess[bytes]":
        headers, assembler, linker = (f"{self._rules}.{tool}" for tool in ("cpp", "as", "ld"))
        env = {"SUNPRO_DEPENDENCIES": headers, ASSEMBLER_RULES: assembler}
        env["COMPILER_PATH"] = folder_of(self._config)
        # The project's own request takes the place of ours.
        if found := re.search(r"\0-MF\0?([^\0]+)", "\0".join(["", *arguments])):
            headers = found[1]
        if found := re.search(r"--dependency-file[=,]([^\0,]+)", "\0".join(arguments)):
            linker = found[1]
        elif linked_file([word for word in arguments if word != "-r"]):
            arguments = [*arguments, f"-Wl,--dependency-file={linker}"]
        command = [self._compiler, *arguments]
        done = subprocess.run(
            command, env=os.environ | env, capture_output=is_captured, close_fds=False
        )
        # The assembler also lists the name that the object records as its source's.
        sources = {os.path.basename(word) for word in (*arguments, self._call["source"] or "")}
        listed = (
            name for path in glob.glob(f"{assembler}.*") for name in reads.in_make_rules(path)
        )
        embedded = [name for name in listed if name not in sources and os.path.isfile(name)]
        names = (*reads.in_make_rules(headers), *embedded, *reads.in_linker_rules(linker))
        folder = os.getcwd()
        self._append(READ, "".join(f"{os.path.join(folder, name)}\n" for name in names))
        if embedded and self._call["is_cached"]:
            # sccache's key does not hold these files. It stores nothing of a step that fails.
            self._append(UNCACHEABLE, f"it is not cached, as the assembler reads {embedded[0]}\n")
            done.returncode = 1
        return done

    def _path(self, name: str) -> str:
        return f"{self._call['folder']}/{name}"

    def _append(self, name: str, text: str) -> None:
        with open(self._path(name), "ab", buffering=0) as file:
            file.write(os.fsencode(text))


def main() -> None:
    config, (tool, *arguments) = read_config(), sys.argv[1:]
    compiler = config["tools"][tool]
    if CALL not in os.environ:
        os.execv(compiler, [compiler, *arguments])
    status = Step(compiler, json.loads(os.environ[CALL]), config).run(arguments)
    sys.exit(status if status >= 0 else 128 - status)
