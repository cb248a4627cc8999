"""Read a compiler's arguments, in every spelling and from every place, into one value."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from .shared import ON_WINDOWS, Config, as_bytes, as_text, locked

INPUT = ""  # the name of an argument that is no option
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu")
_OBJECT = "obj" if ON_WINDOWS else "o"
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx")
# CMake and Meson try out the compiler in these.
_PROBE_FOLDERS = ("/CMakeScratch/", "/CMakeTmp/", "/CompilerId", "/meson-private/")
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_STEP_VARIABLE = re.compile(r"(CUDAFE|NVVM|LLVMC|OCG|PTXAS|NVLINK|NVASM)_FLAGS|INCLUDES|LIBRARIES")
_MSVC_VARIABLES = ("CL", "_CL_", "LINK", "_LINK_")
_DEEPEST_FILE = 16
# A word ends at a space that is neither quoted nor escaped. To nvcc, ' is no quote.
_NVCC_WORD = re.compile(r'(?:\\.|"(?:\\.|[^"\\])*"|[^\s"\\])+|\S', re.DOTALL)
# On Windows, a backslash is an escape only between quotes.
_WINDOWS_WORD = re.compile(r'(?:"(?:\\.|[^"\\])*"|[^\s"])+|\S', re.DOTALL)
_GCC_WORD = re.compile(r"""(?:\\.|(["'])(?:\\.|(?!\1).)*\1?|[^\s"'\\])+""", re.DOTALL)
_NVCC_JOINED = ("I", "D", "U", "L", "l")
_GCC_JOINED = ("isystem", "iquote", "idirafter", "MF", "MT", "MQ", "o", "x", *_NVCC_JOINED)
_GCC_SEPARATE = (
    *(*_GCC_JOINED, "include", "imacros", "isysroot", "iprefix", "B", "T", "u", "e", "z", "param"),
    *("Xlinker", "Xassembler", "Xpreprocessor", "dumpdir", "dumpbase", "dumpbase-ext", "std"),
)
_GCC_LONG = {"output": "o", "compile": "c", "preprocess": "E", "assemble": "S", "language": "x"}
# The first that a call has decides what it makes. With none, it links.
_PHASES = {
    "text": ("E", "M", "MM", "S", "fsyntax-only", "dryrun", "###", "clean"),
    "code": ("cubin", "ptx", "optix-ir", "ltoir"),  # for one GPU, as a file of its own
    "fatbin": ("fatbin", "cuda"),
    "device-link": ("dlink",),
    "object": ("c", "dc", "dw"),
    "partial-link": ("lib", "r"),
}


class NotUnderstoodError(Exception):
    """It holds the reason."""


class Option(NamedTuple):
    name: str  # its short name, with no dash
    value: str
    words: tuple[str, ...]  # as it was written
    is_in_file: bool = False


def option(name: str, value: str) -> Option:
    return Option(name, value, (f"-{name}={value}",))


class Call(NamedTuple):
    tool: str  # gcc, g++, gfortran or nvcc. On Windows: cl, link, lib or nvcc
    options: tuple[Option, ...]
    option_files: tuple[str, ...] = ()  # that they were read from

    def has(self, *names: str) -> bool:
        return any(each.name in names for each in self.options)

    def values(self, name: str) -> list[str]:
        return [each.value for each in self.options if each.name == name]

    def last(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def without(self, *names: str) -> "Call":
        return self.having(each for each in self.options if each.name not in names)

    def having(self, options: Iterable[Option]) -> "Call":
        return self._replace(options=tuple(options))

    @property
    def phase(self) -> str:
        if not self.has(INPUT, "l", "o"):
            return "question"  # such as --version
        phase = next((phase for phase, names in _PHASES.items() if self.has(*names)), "link")
        language, inputs = self.last("x") or "", self.values(INPUT)
        is_header = inputs and not language and inputs[-1].endswith(_HEADER_SUFFIXES)
        if phase != "text" and (language.endswith("-header") or is_header):
            return "header"  # a precompiled one
        return "partial-link" if phase == "link" and "-r" in self.linker_words else phase

    @property
    def linker_words(self) -> list[str]:
        given = [each.words[0][4:] for each in self.options if each.name.startswith("Wl,")]
        return ",".join([*given, *self.values("Xlinker")]).split(",")

    @property
    def sources(self) -> list[str]:
        """Its inputs in C, C++ or CUDA."""
        found, language = [], self.last("x") if self.tool == "nvcc" else None
        for each in self.options:
            if each.name == "x" and self.tool != "nvcc":
                language = None if each.value == "none" else each.value
            elif each.name == INPUT and each.value != "-":
                is_named = language in ("c", "c++", "cu") and not is_linkable(each.value)
                if is_named or (not language and each.value.endswith(_SOURCE_SUFFIXES)):
                    found.append(each.value)
        return found

    @property
    def has_cuda(self) -> bool:
        is_named = self.last("x") == "cu"
        return self.tool == "nvcc" and any(is_named or s.endswith(".cu") for s in self.sources)

    @property
    def is_probe(self) -> bool:
        places = [path.replace(os.sep, "/") for path in (f"{os.getcwd()}/", *self.sources)]
        return any(folder in place for place in places for folder in _PROBE_FOLDERS)

    @property
    def output(self) -> str:
        return self.output_for(self.last(INPUT) or "")

    def output_for(self, source: str) -> str:
        stem = os.path.splitext(os.path.basename(source))[0]
        suffix = next((name for name in ("cubin", "ptx", "fatbin") if self.has(name)), _OBJECT)
        usual = {"link": "a.out", "device-link": f"a_dlink.{_OBJECT}"}.get(self.phase)
        return self.last("o") or os.path.join(self.last("odir") or "", usual or f"{stem}.{suffix}")

    @property
    def named_files(self) -> list[str]:
        """The files that it names anywhere, as in -Xptxas=--options-file=FILE, but for outputs."""
        named = self.without("o", "MF", "MT", "MQ", "D", "ccbin").options
        return files_named_in(text for each in named for text in (each.value, *each.words))

    @property
    def variables(self) -> list[str]:
        """nvcc gives these to its own steps, as PTXAS_FLAGS to ptxas."""
        names = sorted(filter(_STEP_VARIABLE.fullmatch, os.environ)) if self.tool == "nvcc" else []
        names += [name for name in _MSVC_VARIABLES if ON_WINDOWS and name in os.environ]
        return [f"{name}={os.environ[name]}" for name in names]

    def words(self, config: Config) -> list[str]:
        """What came from a file of options goes back into one, where it means just the same."""
        words: list[str] = []
        held: list[str] = []
        for each in (*self.options, Option(INPUT, "", ())):
            if held and not each.is_in_file:
                path = _write_options(held, config)
                words += ["--options-file", path] if self.tool == "nvcc" else [f"@{path}"]
                held = []
            (held if each.is_in_file else words).extend(each.words)
        return words


def is_linkable(path: str) -> bool:
    return bool(re.search(r"\.(o|obj|a|lib|res|exp|so[.\d]*)$", path))


def files_named_in(texts: Iterable[str]) -> list[str]:
    parts = (part for text in texts for part in (text, *re.split(r"""[=,@\s"']""", text)))
    return list(filter(os.path.isfile, dict.fromkeys(parts)))


def read_call(tool: str, words: list[str], config: Config) -> Call:
    """nvcc's variables are taken out of the environment, since the call now holds their flags."""
    files: list[str] = []
    if tool == "nvcc":
        before, after = (_nvcc_words(os.environ.pop(name, ""), name) for name in _FLAG_VARIABLES)
        options = tuple(_nvcc_options([*before, *words, *after], config, files))
    else:
        options = tuple(_gcc_options(_gcc_words(words, files)))
    return Call(tool, options, tuple(files))


def _nvcc_options(
    words: list[str], config: Config, files: list[str], depth: int = 0
) -> Iterator[Option]:
    def meant(word: str) -> str:
        escaped = r'\\(")|"' if ON_WINDOWS else r'\\(.)|"'
        return re.sub(escaped, r"\1", word) if depth else word

    remaining = iter(words)
    for word in remaining:
        flag, is_joined, value = meant(word).partition("=")
        written = [word]
        if not flag.startswith("-") or flag == "-":
            name, value = INPUT, meant(word)
        elif flag not in config["nvcc_options"] and flag[1] in _NVCC_JOINED:
            name, value = flag[1], meant(word)[2:]
        elif re.fullmatch(r"-t\d+", flag):
            name, value = "t", flag[2:]
        else:
            known = config["nvcc_options"].get(flag)
            name, has_value = known or (flag, not is_joined and _wants_value(flag, config))
            if has_value and not is_joined:
                written += islice(remaining, 1)
                value = meant("".join(written[1:]))
        if name != "optf":
            yield Option(name, value, tuple(written), is_in_file=bool(depth))
            continue
        for path in value.replace('"', "").split(","):
            files.append(path)
            held = _nvcc_words(_text_of(path, depth), path)
            yield from _nvcc_options(held, config, files, depth + 1)


def _nvcc_words(text: str, place: str) -> list[str]:
    words = (_WINDOWS_WORD if ON_WINDOWS else _NVCC_WORD).findall(text)
    if '"' in words:
        raise NotUnderstoodError(f"{place} has a quote that is not closed")
    return words


def _wants_value(flag: str, config: Config) -> bool:
    """Of an option that nvcc's help leaves out, such as -Xfatbin."""
    said = subprocess.run([config["tools"]["nvcc"], flag], capture_output=True, check=False)
    return b"argument expected" in said.stdout + said.stderr


def _gcc_words(
    words: list[str], files: list[str], depth: int = 0
) -> Iterator[tuple[str, str, bool]]:
    """Each as it is meant and as it is written, and whether it is in a file."""
    for word in words:
        meant = word
        if depth:
            meant = re.sub(r"""\\(.)|(["'])((?:\\.|(?!\2).)*)\2?""", _unquoted, word)
        if meant.startswith("@") and os.path.isfile(meant[1:]):
            held = [found[0] for found in _GCC_WORD.finditer(_text_of(meant[1:], depth))]
            files.append(meant[1:])
            yield from _gcc_words(held, files, depth + 1)
        else:
            yield meant, word, bool(depth)


def _unquoted(found: re.Match[str]) -> str:
    return found[1] or re.sub(r"\\(.)", r"\1", found[3])


def _gcc_options(words: Iterator[tuple[str, str, bool]]) -> Iterator[Option]:
    for meant, word, is_in_file in words:
        name, is_joined, value = meant.lstrip("-").partition("=")
        name, written = _GCC_LONG.get(name, name), [word]
        if not meant.startswith("-") or meant == "-":
            name, value = INPUT, meant
        elif name in _GCC_SEPARATE and not is_joined:
            for given, following, _ in islice(words, 1):
                value, written = given, [word, following]
        elif start := next((n for n in _GCC_JOINED if meant.startswith(f"-{n}")), None):
            name, value = start, meant[1 + len(start) :]
        yield Option(name, value, tuple(written), is_in_file)


def _text_of(path: str, depth: int) -> str:
    return as_text(file_of_options(path, depth))


def file_of_options(path: str, depth: int) -> bytes:
    if depth > _DEEPEST_FILE:
        raise NotUnderstoodError(f"the file of options {path} includes itself")
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise NotUnderstoodError(f"cannot read the options in {path}: {error.strerror}") from None


def _write_options(words: list[str], config: Config) -> str:
    """It is named by its text, so sccache's key holds that."""
    import hashlib

    text = as_bytes("\n".join(words) + "\n")
    path = f"{config['work']}/cuda/options-{hashlib.sha256(text).hexdigest()[:16]}"
    with locked(f"{path}.lock"):  # Windows replaces no file that another call is reading
        if not os.path.exists(path):
            with open(path, "wb") as file:
                file.write(text)
    return path
