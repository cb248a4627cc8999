"""A project's name and version, where they can be read without running its code."""

import ast
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelmill._base.errors import InputError
from wheelmill._wheel.readers.distribution import read_headers


@dataclass(frozen=True)
class Identity:
    name: str  # normalised
    version: str  # public: the label is wheelmill's to add

    @property
    def file_stem(self) -> str:
        return self.name.replace("-", "_")


def read_identity(
    folder: Path, name: str | None = None, version: str | None = None
) -> Identity | None:
    """`name` and `version` are what pyproject.toml says. None: only the build backend can tell."""
    if (folder / "PKG-INFO").is_file():
        headers = read_headers((folder / "PKG-INFO").read_bytes())
        name, version = (next(iter(headers.get(key, ())), None) for key in ("name", "version"))
    else:
        literals = _setup_literals(folder / "setup.py")
        name, version = name or literals.get("name"), version or literals.get("version")
    if not name or not version:
        return None
    try:
        return Identity(canonicalize_name(name), Version(version).public)
    except InvalidVersion:
        raise InputError(f"{folder}: '{version}' is not a version. Write one like 1.0.0.") from None


def _setup_literals(script: Path) -> dict[str, str]:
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
                    literals[keyword.arg] = value.value
    return literals
