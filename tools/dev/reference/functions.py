"""The page of tile-attn's functions, from their source, which needs no torch to be read."""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from reference.prose import bullet

_INTRODUCTION = """\
# tile-attn's functions

[tile-attn's README](../../packages/tile-attn/README.md) shows them in use, and has their limits.
Shapes are written like `[batch, queries, heads, dim]`.
"""
_BRACKETED = re.compile(r"\w*\[(?:[^][]|\[[^][]*\])*\]")
_MODULES = ("tile_attn", "tile_attn.compat")


def page(source: Path) -> str:
    parts = [_INTRODUCTION]
    for module in _MODULES:
        parts.append(f"## {module}\n")
        for function in _exported(source, module):
            signature, described = _signature(function), _described(function)
            parts.append(f"### {function.name}\n\n```text\n{signature}\n```\n\n{described}\n")
    return "\n".join(parts)


def _tree(source: Path, module: str) -> ast.Module:
    path = source.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(path.read_text(encoding="utf-8"))


def _exported(source: Path, module: str) -> Iterator[ast.FunctionDef]:
    for node in _tree(source, module).body:
        if isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                if not alias.asname:
                    yield _definition(source, node.module, alias.name)


def _definition(source: Path, module: str, name: str) -> ast.FunctionDef:
    # From the end, since overloads come before the function itself.
    for node in reversed(_tree(source, module).body):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
    return next(function for function in _exported(source, module) if function.name == name)


def _signature(function: ast.FunctionDef) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = f"{function.name}({ast.unparse(function.args)})"
    return textwrap.fill(text, 96, subsequent_indent="    ")


def _described(function: ast.FunctionDef) -> str:
    docstring = _BRACKETED.sub(r"`\g<0>`", ast.get_docstring(function) or "")
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title == "Args:":
            entries = re.split(r"\n(?=\w)", textwrap.dedent(body))
            named = (re.sub(r"^\w+", r"`\g<0>`", " ".join(entry.split())) for entry in entries)
            paragraph = "\n".join(map(bullet, named))
        elif title == "Returns:":
            paragraph = textwrap.fill(f"Returns: {' '.join(body.split())}", 104)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)
