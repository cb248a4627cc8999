"""YAML read as it was typed: every scalar stays text, and every value remembers its line."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from wheelmill._base.errors import InputError

KeyPath = tuple[str | int, ...]
_MAX_DEPTH = 12


@dataclass(frozen=True)
class Document:
    path: Path
    data: Mapping[str, object]
    lines: Mapping[KeyPath, int]

    def where(self, location: KeyPath) -> str:
        """`file:line` of a value, or of the nearest enclosing one that is in the file."""
        while location and location not in self.lines:
            location = location[:-1]
        line = self.lines.get(location)
        return f"{self.path}:{line}" if line else str(self.path)

    def error(self, location: KeyPath, message: str) -> InputError:
        return InputError(f"{self.where(location)}: {message}")


def split_words(value: object) -> object:
    """Let `a; b`, `a, b`, `a b` and a YAML list all mean the same list."""
    if isinstance(value, str):
        return re.findall(r"[^;,\s]+", value)
    return value


def read_document(path: Path) -> Document:
    text = _read_text(path)
    try:
        roots = [root for root in YAML(pure=True).compose_all(text) if not _is_null(root)]
    except MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except (YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML text: {str(error).splitlines()[0]}") from None
    if len(roots) > 1:
        line = roots[1].start_mark.line + 1
        raise InputError(f"{path}:{line}: a second document starts here. Remove the `---`.")
    lines: dict[KeyPath, int] = {(): 1}
    data = _convert(roots[0], (), lines, path) if roots else None
    if not isinstance(data, dict):
        raise InputError(f"{path}:1: expected `key: value` lines. `wheelmill init` writes a start.")
    return Document(path, data, lines)


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. "
            "Name the file with --matrix, or write one with `wheelmill init`."
        ) from None
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def _syntax_error(path: Path, text: str, error: MarkedYAMLError) -> InputError:
    line = (error.problem_mark or error.context_mark).line
    typed = "".join(text.splitlines()[line : line + 1])
    if "\t" in typed:
        hint = "Use spaces, not tabs."
    elif "\u00a0" in text:
        pasted = text.count("\n", 0, text.index("\u00a0")) + 1
        hint = f"Line {pasted} holds a no-break space. Type a plain one."
    elif re.search(r":\s+>", typed):
        hint = 'Put a value that starts with > in quotes, like ">=2.9".'
    elif error.context_mark and error.context_mark.line != line:
        hint = f"Check brackets, quotes and indentation from line {error.context_mark.line + 1} on."
    else:
        hint = "Check this line's brackets, quotes and indentation."
    return InputError(f"{path}:{line + 1}: {error.problem}. {hint}")


def _is_null(node: Node) -> bool:
    return str(node.tag).endswith(":null")


def _convert(node: Node, location: KeyPath, lines: dict[KeyPath, int], path: Path) -> object:
    if len(location) > _MAX_DEPTH:
        raise InputError(f"{path}:{node.start_mark.line + 1}: nested too deeply. Flatten it.")
    if isinstance(node, MappingNode):
        return _convert_mapping(node, location, lines, path)
    if isinstance(node, SequenceNode):
        items = []
        for index, item in enumerate(node.value):
            lines[(*location, index)] = item.start_mark.line + 1
            items.append(_convert(item, (*location, index), lines, path))
        return items
    return "" if _is_null(node) else node.value.strip()


def _convert_mapping(
    node: MappingNode, location: KeyPath, lines: dict[KeyPath, int], path: Path
) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key_node, value_node in node.value:
        key, line = str(key_node.value), key_node.start_mark.line + 1
        if key in mapping:
            first = lines[(*location, key)]
            raise InputError(f"{path}:{line}: '{key}' is also on line {first}. Keep one of them.")
        lines[(*location, key)] = line
        mapping[key] = _convert(value_node, (*location, key), lines, path)
    merged = mapping.get("<<")
    if isinstance(merged, dict):
        del mapping["<<"]
        return merged | mapping
    return mapping
