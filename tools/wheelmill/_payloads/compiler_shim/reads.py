"""Which files a compile or a link read."""

import hashlib
import os
import re
from collections.abc import Iterable

from .arguments import Call
from .shared import CONFIG_FILE, GENERATED, OUTSIDE, READ, Config, as_text, project_path, report

_WORD = re.compile(r"(?:\\.|[^\s\\])+")


def in_make_rules(path: str) -> list[str]:
    """The prerequisites in a dependency file of the preprocessor's or the assembler's."""
    rules = text_of(path).replace("\\\n", " ").splitlines()
    words = (word for rule in rules for word in _WORD.findall(rule.partition(": ")[2]))
    return [re.sub(r"\\([ #\\])", r"\1", word).replace("$$", "$") for word in words]


def _as_named(path: str, call: Call) -> str:
    """sccache makes the call's folders absolute. To make, that name is another target."""
    given = [*map(os.path.dirname, call.sources), *call.values("I"), *call.values("isystem")]
    folders = {os.path.join(os.getcwd(), folder, ""): folder for folder in given}
    if found := max(filter(path.startswith, folders), key=len, default=None):
        return os.path.join(folders[found], path.removeprefix(found))
    return path


def write_make_rules(call: Call, read: Iterable[str]) -> None:
    """The dependency file that the call asks for. nvcc's own files of the steps are gone by now."""

    def escaped(path: str) -> str:
        return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")

    names = {_as_named(path, call) for path in filter(os.path.isfile, set(read))}
    paths = [*call.sources, *sorted(names)]
    text = f"{call.last('MT') or escaped(call.output)} : {' '.join(map(escaped, paths))}\n"
    if call.has("MP"):
        text += "".join(f"{escaped(path)}:\n" for path in paths[1:])
    with open(call.last("MF") or f"{os.path.splitext(call.output)[0]}.d", "wb") as file:
        file.write(os.fsencode(text))


def in_linker_rules(path: str) -> list[str]:
    """The linker escapes nothing, but it gives each input an empty rule of its own."""
    return [line[:-1] for line in text_of(path).splitlines() if line.endswith(":")]


def text_of(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with open(path, "rb") as file:
        return as_text(file.read())


def sha256_of(path: str) -> str:
    sha256 = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            sha256.update(block)
    return sha256.hexdigest()


def report_generated(paths: Iterable[str], config: Config) -> None:
    """The hash of each source or header that the build wrote, as a rehearsal must write it too."""
    began = os.stat(f"{os.path.dirname(__file__)}/{CONFIG_FILE}").st_ctime_ns
    ours = tuple(f"{config['work']}/{folder}/" for folder in ("src", "build", "tmp"))
    for path in {os.path.realpath(path) for path in paths}:
        if path.startswith(ours) and os.path.isfile(path) and os.stat(path).st_ctime_ns > began:
            report(config, GENERATED, f"{os.path.basename(path)}\t{sha256_of(path)}")


def report_read(paths: Iterable[str], started: int, config: Config) -> None:
    """`started` is by the file system's clock. A file changed since then is given no hash."""
    ours = (f"{config['work']}/", f"{config['cache']}/")
    # A link that leaves the cache's installed packages would be our own doing.
    installed = tuple(f"{config['cache']}/{area}/" for area in ("toolchains", "envs", "torch-sdk"))
    for path in {os.path.join(os.getcwd(), path) for path in paths}:
        plain = os.path.normpath(path)
        if plain.startswith(installed) or not os.path.isfile(path):
            continue
        real = os.path.realpath(path)
        if real.startswith(f"{config['work']}/src/"):
            report(config, READ, project_path(real, config))
        if real.startswith(ours):
            continue
        # By the name that was used, so that a link which is pointed elsewhere counts as a change.
        name = plain if not plain.startswith(ours) and os.path.realpath(plain) == real else real
        sha256 = sha256_of(real)
        is_settled = os.stat(real).st_ctime_ns <= started
        report(config, OUTSIDE, f"{sha256 if is_settled else ''} {name}")
