"""A project's name and version, where they can be read without running its code."""

import ast
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.metadata import parse_email


def read_identity(folder: Path, project: Mapping[str, Any]) -> tuple[str | None, str | None]:
    if (folder / "PKG-INFO").is_file():
        metadata, _ = parse_email((folder / "PKG-INFO").read_bytes())
        return metadata.get("name"), metadata.get("version")
    literals = _setup_literals(folder / "setup.py")
    name, version = (project.get(key) or literals.get(key) for key in ("name", "version"))
    return name, version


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
