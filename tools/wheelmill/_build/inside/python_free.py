"""Take Python's declarations out of a preprocessed source that uses none of them.

Most sources reach Python.h only through torch/extension.h. The compiler is given the text that is
left, and sccache hashes that same text, so one Python's object serves another only if their inputs
were equal. Macros were expanded with the real headers, so whatever they changed is still there.
A source that needs a missing declaration does not compile, and is then compiled whole.
"""

import os
import re

from .shared import Config

COMMON_SITE_PACKAGES = "/wheelmill/site-packages"
# Before the real headers on the include path.
SHADOWS = f"{os.path.dirname(__file__)}/shadows"

_MARKER = re.compile(r'\n# (\d+) "(.*)"([ 1-4]*)(?=\n)')
_PYTHON_HEADER = re.compile(r"/include/python3\.\d+t?/")
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"](.+)[>"]', re.MULTILINE)
_RAW_STRING = re.compile(r'R"([^()\\\s]{0,16})\((.*?)\)\1"', re.DOTALL)
# Strings are matched only to be passed over.
_NAME = re.compile(
    r""" "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])'
    | \b(_?Py[A-Z_]\w* | THP\w+ | _object\b | (?:py|pybind11)::\w+) """,
    re.VERBOSE,
)
_MOCKED = re.compile(
    r"(py|pybind11)::(module_?|arg|kw_only|pos_only|call_guard|gil_scoped_release)"
)


class NeedsPythonError(Exception):
    """It holds the reason."""


def site_packages_pattern(config: Config) -> re.Pattern[str]:
    """The folders that hold the same headers under another name for each Python."""
    venv = re.escape(config["cache"]) + r"/envs/build-\w+/lib/python[\d.]+t?/site-packages"
    return re.compile(f"(?:{'|'.join([venv, *map(re.escape, config['torch_folders'])])})(?=/)")


def without_python(text: str, config: Config, is_device: bool) -> str | None:
    """None if the text holds nothing of one Python's."""
    _, *parts = _MARKER.split(f"\n{text}")
    files = set(parts[1::4])
    cache, site_packages = config["cache"], site_packages_pattern(config)
    if not any(_PYTHON_HEADER.search(file) or site_packages.match(file) for file in files):
        return None
    if any(_MARKER.search(found[2]) for found in _RAW_STRING.finditer(text)):
        raise NeedsPythonError("a raw string in it looks like the preprocessor's own lines")
    bindings = _binding_headers(files, cache)
    kept, own, dropped = [f'# {parts[0]} "{parts[1]}"'], [], []
    stack = [False]  # for each open file, whether it is Python's or was included by one that is
    for line, file, flags, body in zip(*(parts[n::4] for n in range(4)), strict=True):
        if "1" in flags:
            stack.append(stack[-1] or bool(_PYTHON_HEADER.search(file)))
        elif "2" in flags:
            stack.pop()
        if stack[-1] or file in bindings:
            dropped.append(body)
        elif body.strip():
            # Nesting is left out, since it would tell who included a header first.
            name, kind = site_packages.sub(COMMON_SITE_PACKAGES, file), flags.lstrip(" 12")
            kept.append(f'# {line} "{name}" {kind}{body.rstrip()}')
            if not file.startswith((f"{cache}/toolchains/", SHADOWS)) and not _is_torch(
                file, cache
            ):
                own.append(body)
    _refuse_python_names("".join(own), "".join(dropped), is_device)
    return "\n".join([*kept, ""])


def _refuse_python_names(own: str, dropped: str, is_device: bool) -> None:
    """This spares a compile that would fail, or that would find PyObject to be incomplete."""
    for name in dict.fromkeys(filter(None, _NAME.findall(own))):
        if "::" in name:
            is_missing = "pybind11" in dropped and not (is_device and _MOCKED.fullmatch(name))
        else:
            is_missing = bool(re.search(rf"{name}\b", dropped))
        if is_missing:
            raise NeedsPythonError(f"it uses {name}")


def _is_torch(file: str, cache: str) -> bool:
    return file.startswith(f"{cache}/envs/") and "/torch/include/" in file


def _binding_headers(files: set[str], cache: str) -> set[str]:
    """pybind11's headers, and those of torch's that lead to them or to Python.h."""
    pybind11 = tuple(
        file.removesuffix("detail/common.h")
        for file in files
        if file.endswith("/pybind11/detail/common.h")
    )
    includes = {}
    for file in files:
        if _is_torch(file, cache) and "/torch/include/torch/" in file:
            with open(file, encoding="latin-1") as header:
                includes[file] = _INCLUDE.findall(header.read())
    found = {file for file in files if file.startswith(pybind11)}
    names = {"Python.h"}
    while more := [
        file
        for file, wanted in includes.items()
        if file not in found and any(n in names or n.startswith("pybind11/") for n in wanted)
    ]:
        found.update(more)
        names.update(file.rpartition("/include/")[2] for file in more)
    return found
