"""What a project's build scripts say of its release: GPU lists, a label, a wheel to download."""

import ast
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._init.shell import Command, Found, Repository
from wheelmill._project.build_files import _DOWNLOADS, _NAMES_GPUS, BuildFiles
from wheelmill._targets.gpus import Target, parse_targets
from wheelmill._targets.toolkits import KNOWN_GPUS

_MAX_LINE = 2000
_GPU = r"(?:sm_?|compute_)?(?:\d\d?\.\d|\d{2,3})[af]?(?:-real|-virtual|\+PTX)?(?![\w.])"
# As in A=80;90, set(A 80 90), getenv("A", "8.0 9.0") and A = ["80", "90"].
_NAMED_LIST = re.compile(
    rf"""(?<![\w])(?:-D)?(?P<name>[A-Za-z_]\w{{0,80}}+)(?::STRING)?(?P<is>["'\]]*\s*[=,:]\s*|\s+)"""
    rf"""(?:[\[{{(]\s*)?[\\"']*(?P<list>{_GPU}(?:[;,\s"']+{_GPU})*)"""
)
_GENCODE = re.compile(r"""arch=compute_\w+,code=[\\"'\[]*((?:(?:sm|compute)_\d+[af]?,?)+)""")
_FOR_CMAKE = re.compile("CUDA_ARCHITECTURES$|^CUDAARCHS$")
_NO_LIST_OF_GPUS = re.compile(r"(?i)hip|rocm|amd|xpu|_all|min|max|cibw")
_REPLACES_THE_BUILD = re.compile(r"class \w+\(.*bdist_wheel|def build_wheel\(")
_CIBUILDWHEEL_TABLE = re.compile(
    r"(?ms)^\[+tool\.cibuildwheel.*?(?=^\[|\Z)"
)  # it has its own reader
_OTHER_VENDORS = re.compile("(?i)rocm|hip|xpu")


@dataclass(frozen=True)
class GpuList:
    targets: tuple[Target, ...]
    where: str


def gpu_lists(commands: Iterable[Command]) -> list[GpuList]:
    """The last that is surely set, and those that may be set after it."""
    lists: list[GpuList] = []
    for command in commands:
        for _, targets in _named_lists(command.text):
            if not lists or targets != lists[-1].targets:
                lists = [*(() if command.is_sure else lists), GpuList(targets, command.where)]
    return lists


def with_placeholders(setting: str) -> str:
    """`NAME=value`, with each wheel's own GPUs in the place of a list, and spelled as that was."""
    for found, _ in reversed(list(_named_lists(setting))):
        name = "gpus.sm" if "sm_" in found["list"] else "gpus.numbers"
        if _FOR_CMAKE.search(found["name"]) or re.search("-real|-virtual", found["list"]):
            name = "gpus.cmake"
        elif "." in found["list"]:
            name = "gpus.torch" if "PTX" in found["list"] else "gpus"
        separator = "".join(re.findall("[, ]", found["list"])[:1]) if ";" not in found[0] else ""
        placeholder = f"{{{name}:{separator}}}" if separator else f"{{{name}}}"
        setting = setting[: found.start("list")] + placeholder + setting[found.end("list") :]
    return setting


def _named_lists(text: str) -> Iterator[tuple[re.Match[str], tuple[Target, ...]]]:
    for found in _NAMED_LIST.finditer(text):
        name, is_for_cmake = found["name"], bool(_FOR_CMAKE.search(found["name"]))
        before = text[max(found.start() - 20, 0) : found.start()]
        is_set = found["is"].strip() or before.rstrip().lower().endswith("set(")
        is_gencode = name == "arch" and found["list"].startswith("compute_")
        if _NAMES_GPUS.search(name) and not _NO_LIST_OF_GPUS.search(name) and not is_gencode:
            words = re.findall(_GPU, found["list"])
            if is_for_cmake:  # where a plain number asks for PTX too
                words = [word if "-" in word else f"{word}+PTX" for word in words]
            if (is_set or is_for_cmake) and (targets := _known(" ".join(words))):
                yield found, targets


def _known(text: str) -> tuple[Target, ...]:
    with suppress(InputError):
        targets = parse_targets(text)
        return targets if any(target.arch.plain in KNOWN_GPUS for target in targets) else ()
    return ()


@dataclass(frozen=True)
class BuildScripts(BuildFiles):
    repository: Repository

    @cached_property
    def _texts(self) -> dict[str, str]:
        """Those that the build reads, by their paths in the repository. Nested ones come last."""
        tops = (self.folder / name for name in ("pyproject.toml", "setup.cfg"))
        own = (p for p in self._native if not re.search("(?i)party|vendor|extern", self._name(p)))
        paths = [*self._python, *self._backend(), *tops, *sorted(own, key=lambda p: len(p.parts))]
        texts = {self._name(path): self.repository.read(path) or "" for path in paths}
        texts = {name: _CIBUILDWHEEL_TABLE.sub(_blank, text) for name, text in texts.items()}
        return {name: re.sub(r"(?m)(^|\s)#.*", r"\1", text) for name, text in texts.items()}

    def _name(self, path: Path) -> str:
        return (
            self.folder.resolve().relative_to(self.repository.root) / path.relative_to(self.folder)
        ).as_posix()

    def _backend(self) -> Iterator[Path]:
        """A build backend or a provider of the version that lies in the project."""
        text = self.repository.read(self.folder / "pyproject.toml") or ""
        folders = tomllib.loads(text).get("build-system", {}).get("backend-path", ())
        for module in re.findall(r"""(?:build-backend|provider)\s*=\s*["'](\w[\w.]*\w)""", text):
            for folder in (".", *(folders if isinstance(folders, list) else ())):
                stem = self.folder.joinpath(str(folder).lstrip("/"), *module.split("."))
                yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))

    def _lines(self) -> Iterator[Found]:
        for name, text in self._texts.items():
            for number, line in enumerate(text.split("\n"), 1):
                yield Found(line[:_MAX_LINE], f"{name}:{number}")

    def reads(self, variable: str) -> bool:
        """CMake's scripts name it as $ENV{A}, and Python's in quotes."""
        pattern = re.compile(rf"""ENV\{{{re.escape(variable)}\}}|["']{re.escape(variable)}["']""")
        return any(map(pattern.search, self._texts.values()))

    def gpus(self) -> list[GpuList]:
        """Each list that has a name, or else all of the -gencode flags as one."""
        named = []
        for name, text in self._texts.items():
            for found, targets in _named_lists(text):
                line = text.count("\n", 0, found.start()) + 1
                named.append(GpuList(targets, f"{name}:{line}"))
        flags = [
            (code, each.where) for each in self._lines() for code in _GENCODE.findall(each.text)
        ]
        targets = _known(" ".join(code for code, _ in flags))
        return named or ([GpuList(targets, flags[0][1])] if targets else [])

    def gpu_variables(self) -> list[str]:
        return [name for name in super().gpu_variables() if not _NO_LIST_OF_GPUS.search(name)]

    def gpu_settings(self) -> dict[str, Found]:
        """The project's own variables whose default is a list, which shows the spelling."""
        settings = {}
        for line in self._lines():
            for found, _ in _named_lists(line.text):
                if found["name"] in self.gpu_variables():
                    setting = with_placeholders(f"{found['name']}={found['list']}")
                    settings[found["name"]] = Found(setting.partition("=")[2], line.where)
        return settings

    def own_label(self) -> Found | None:
        """A line that seems to add a label to the version."""
        pattern = r"""(?i)version.*["'][^"']*\+(cu|torch|pt)\w*\{"""
        return next((line for line in self._lines() if re.search(pattern, line.text)), None)

    def guessed_wheel(self) -> Found | None:
        """The name under which a build looks for a ready wheel, in place of compiling."""
        scripts = {name: text for name, text in self._texts.items() if name.endswith(".py")}
        for pattern in (_DOWNLOADS, _REPLACES_THE_BUILD):
            if not any(map(pattern.search, scripts.values())):
                return None
        names = []
        for name in scripts:
            with suppress(SyntaxError, ValueError, RecursionError):
                for node in ast.walk(ast.parse(self.repository.read(name) or "")):
                    if isinstance(node, ast.JoinedStr | ast.Constant):
                        text = ast.unparse(node)
                        if re.search(r"(\{|%s).*-.*(\{|%s).*\.whl['\"]$", text):
                            names.append(Found(text, f"{name}:{node.lineno}"))
        return min(names, key=lambda each: bool(_OTHER_VENDORS.search(each.text)), default=None)


def _blank(found: re.Match[str]) -> str:
    return "\n" * found[0].count("\n")
