"""cibuildwheel's settings, as it would lay them over each other for one platform."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from wheelmill._base.errors import InputError
from wheelmill._init.shell import UNKNOWN, Command, Found, Repository, Shell, words
from wheelmill._init.workflows import table
from wheelmill._targets.platform import BUILD_PLATFORMS, Platform

# A wildcard selects these. Any other Python must be named, since few dependencies serve it.
_USUAL_PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
_OTHER_PYTHONS = ("3.8", "3.9", "3.13t", "3.14t", "3.15", "3.15t")
_NOT_CARRIED = {
    "before-all": "Put the packages that it installs under `toolchain`. CUDA is there already",
    "before-build": "Put the packages that it installs under `build-requires`",
    "test-command": "Name your tests with `test.smoke` or `test.gpu-tests`",
    "repair-wheel-command": "wheelmill bundles the libraries that `dependencies` do not bring",
}


@dataclass(frozen=True)
class Setting:
    value: object
    where: str

    @property
    def words(self) -> list[str]:
        return (
            list(map(str, self.value)) if isinstance(self.value, list) else words(str(self.value))
        )


@dataclass(frozen=True)
class Cibuildwheel:
    file: str
    text: str
    options: Mapping[str, object]
    variables: Mapping[str, Found]

    def get(self, option: str, platform: Platform) -> Setting | None:
        name = f"CIBW_{option}".upper().replace("-", "_")
        for variable in (f"{name}_{platform.system.upper()}", name):
            if found := self.variables.get(variable):
                return Setting(found.text, found.where)
        for system in (platform.system, None):
            options = table(self.options.get(system)) if system else self.options
            if option in options:
                return Setting(options[option], self._where(option, system))
        return None

    def _where(self, option: str, system: str | None) -> str:
        header = re.search(rf"cibuildwheel\.{system}\]", self.text)
        start = header.start() if header else max(self.text.find("tool.cibuildwheel"), 0)
        found = re.compile(rf"(?m)(^|\.){re.escape(option)}\s*[=.\]]").search(self.text, start)
        line = self.text.count("\n", 0, found.start() if found else start) + 1
        return f"{self.file}:{line}"

    def platforms(self, host: Platform) -> Iterator[Platform | str]:
        """Text stands for one that wheelmill does not build."""
        archs = self.get("archs", host)
        for arch in archs.words if archs and UNKNOWN not in str(archs.value) else ["auto"]:
            usual = re.fullmatch(r"auto(64)?|native|all", arch)
            platform = host if usual else Platform(host.system, arch.lower())
            yield platform if platform in BUILD_PLATFORMS else str(platform)

    def pythons(self, platform: Platform) -> list[Found] | None:
        """None: the selection is made by a script."""
        from cibuildwheel.selector import selector_matches

        build, skip = self.get("build", platform), self.get("skip", platform)
        wanted, unwanted = (
            " ".join(build.words if build else "*"),
            " ".join(skip.words if skip else ""),
        )
        if UNKNOWN in wanted or (wanted + unwanted).count("{") > 8:
            return None
        where = next((each.where for each in (build, skip) if each), self._where("build", None))
        suffix = f"{'manylinux' if platform.is_linux else 'win'}_{platform.machine}"
        chosen = []
        for python in (*_USUAL_PYTHONS, *_OTHER_PYTHONS):
            tag = f"cp{python.replace('.', '')}"
            if python in _USUAL_PYTHONS or re.search(rf"(cp|\b){tag[2:]}\b", wanted):
                with suppress(Exception):  # its parser of braces has errors of its own
                    name = f"{tag}-{suffix}"
                    if selector_matches(wanted, name) and not selector_matches(unwanted, name):
                        chosen.append(Found(python, where))
        return chosen

    def pairs(self, option: str, platform: Platform) -> list[tuple[str, Found]]:
        """Of a table, or of `A=b C="d e"`. A name comes once for each of its values."""
        if not (setting := self.get(option, platform)):
            return []
        pairs = [(word.partition("=")[0], word.partition("=")[2]) for word in setting.words]
        if isinstance(setting.value, dict):
            lists = {k: v if isinstance(v, list) else [v] for k, v in setting.value.items()}
            pairs = [(name, str(value)) for name, values in lists.items() for value in values]
        return [(name, Found(text, setting.where)) for name, text in pairs]

    def commands(self, repository: Repository, platform: Platform) -> list[Command]:
        """Those that run before a build, where a project often installs its toolkit."""
        shell = Shell(repository, self.variables)
        for option in ("before-all", "before-build"):
            if setting := self.get(option, platform):
                lines = setting.value if isinstance(setting.value, list) else [setting.value]
                file, _, line = setting.where.rpartition(":")
                with suppress(InputError, RecursionError):  # the note on this option stands
                    shell.read("; ".join(map(str, lines)), file, int(line))
        return shell.commands

    def notes(self, platform: Platform) -> Iterator[str]:
        for option, advice in _NOT_CARRIED.items():
            if (setting := self.get(option, platform)) and setting.value:
                yield f"{setting.where}: cibuildwheel's {option} is not carried over. {advice}."
        if "overrides" in self.options:
            where = self._where("overrides", None)
            yield f"{where}: cibuildwheel's overrides are not carried over. Check them."


def read_cibuildwheel(
    repository: Repository, folder: str, variables: Mapping[str, Found], named: str | None = None
) -> Cibuildwheel | str:
    """`named` is the file that a job gives it. Text is a note on one that cannot be read."""
    names = [named.replace("{package}", folder)] if named else []
    names += [f"{folder}/cibuildwheel.toml", f"{folder}/pyproject.toml"]
    for name in (PurePosixPath(name).as_posix() for name in names):
        text = repository.read(name) or ""
        try:
            options = table(table(tomllib.loads(text).get("tool")).get("cibuildwheel"))
        except (ValueError, RecursionError) as error:
            return f"{name} is not valid TOML ({error}), so nothing is taken from it."
        if options:
            return Cibuildwheel(name, text, options, variables)
    return Cibuildwheel("", "", {}, variables)
