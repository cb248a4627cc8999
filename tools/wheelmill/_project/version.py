"""Where a project states its version, and the version that a nightly of it gets."""

import ast
import codecs
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import tomlkit
from packaging.version import InvalidVersion, Version

# How a project tells setuptools-scm, or a plugin around it, to give the version.
_FROM_SCM = re.compile(
    rb"""(?m)^[^#\n]*(tool\.setuptools_scm|use_scm_version|\.setuptools_scm["']|source\s*=\s*["']vcs)"""
)


def setup_literals(script: Path) -> dict[str, ast.Constant]:
    """The arguments of setup() that are plain text, or a name that is only ever set to one."""
    try:
        tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return {}
    nodes = list(ast.walk(tree))
    stores = Counter(n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    constants = {
        target.id: statement.value
        for statement in tree.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name) and stores[target.id] == 1
    }
    literals = {}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setup", "setuptools.setup"):
            for keyword in node.keywords:
                value = keyword.value
                if isinstance(value, ast.Name):
                    value = constants.get(value.id, value)
                if keyword.arg and isinstance(value, ast.Constant) and type(value.value) is str:
                    literals[keyword.arg] = value
    return literals


def restated(folder: Path, version: str) -> dict[str, bytes] | None:
    """The files that give the project that version. None: only its own code can state one.

    None are needed where it comes from setuptools-scm, which takes a version from a variable.
    """
    pyproject, script = folder / "pyproject.toml", folder / "setup.py"
    if pyproject.is_file():
        document = tomlkit.parse(pyproject.read_text(encoding="utf-8-sig"))
        if "version" in (project := document.get("project", {})):
            project["version"] = version
            return {pyproject.name: tomlkit.dumps(document).encode()}
    if (literal := setup_literals(script).get("version")) and literal.lineno == literal.end_lineno:
        lines = script.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        line = lines[literal.lineno - 1]
        start, end = line[: literal.col_offset], line[literal.end_col_offset :]
        lines[literal.lineno - 1] = start + f'"{version}"'.encode() + end
        return {script.name: b"".join(lines)}
    texts = (path.read_bytes() for path in (pyproject, script) if path.is_file())
    return {} if any(map(_FROM_SCM.search, texts)) else None


def released_versions(tags: Iterable[str], pattern: str) -> list[Version]:
    """Of tags that fit the release's pattern, or are a version alone, as older ones may be."""
    start, _, end = pattern.partition("{version}")
    versions = []
    for tag in tags:
        with suppress(InvalidVersion):
            versions.append(Version(tag.removeprefix(start).removesuffix(end)))
    # A tag that is one number, such as a date or a build's, names no release.
    return [
        version for version in versions if len(version.release) > 1 and not version.is_devrelease
    ]


def nightly_version(own: Version, released: Iterable[Version], timestamp: int) -> str:
    """It sorts above every release so far. The time is the commit's, so all machines agree."""
    stamp = datetime.fromtimestamp(timestamp, UTC).strftime("%Y%m%d%H%M%S")
    coming, last = f"{own.public.split('.dev')[0]}.dev{stamp}", max(released, default=None)
    if not last or last < Version(coming):
        return coming
    if last.pre:
        return f"{last.base_version}{last.pre[0]}{last.pre[1] + 1}.dev{stamp}"
    *start, end = (*last.release, 0, 0)[: max(3, len(last.release))]
    epoch = f"{last.epoch}!" if last.epoch else ""
    return f"{epoch}{'.'.join(map(str, (*start, end + 1)))}.dev{stamp}"
