"""YAML read as it was typed: every scalar stays text, and every value remembers its line."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from wheelmill._base.errors import ErrorCode, InputError

KeyPath = tuple[str | int, ...]
_MAX_DEPTH = 12
_MAX_SIZE = 10**6  # of the file, and of its values once every alias is written out
_SIZE_OF_A_VALUE = 10  # besides its text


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
        # `init` writes a relative one into the matrix, which must be the same on Windows.
        name = str(self.path) if self.path.is_absolute() else self.path.as_posix()
        return f"{name}:{line}" if line else name

    def error(self, code: ErrorCode, location: KeyPath, message: str) -> InputError:
        return InputError(code, f"{self.where(location)}: {message}")


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            return parse_document(file.read(_MAX_SIZE + 1), path)
    except OSError as error:
        raise InputError(
            "cannot-read",
            f"Cannot read {path}: {error.strerror}. "
            "Name the file with --matrix, or write one with `wheelmill init`.",
        ) from None


def parse_document(content: bytes, path: Path) -> Document:
    if len(content) > _MAX_SIZE:
        message = f"{path} is past the limit of 1 MB. Check that it is the matrix."
        raise InputError("too-large", message)
    try:
        roots = [root for root in YAML(pure=True).compose_all(content) if not _is_null(root)]
    except MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (YAMLError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        message = f"{path} is not YAML text in UTF-8 ({cause}). Save it so."
        raise InputError("bad-syntax", message) from None
    converter = _Converter(path)
    if len(roots) > 1:
        message = "a second document starts here. Remove the `---`."
        raise converter.error("bad-syntax", roots[1], message)
    data = converter.convert(roots[0], ()) if roots else None
    if not isinstance(data, dict):
        message = f"{path}:1: expected `key: value` lines. `wheelmill init` writes a start."
        raise InputError("bad-syntax", message)
    return Document(path, data, converter.lines)


def _syntax_error(path: Path, error: MarkedYAMLError) -> InputError:
    mark = error.problem_mark or error.context_mark
    line, text = mark.line, mark.buffer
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
    return InputError("bad-syntax", f"{path}:{line + 1}: {error.problem}. {hint}")


def _is_null(node: Node) -> bool:
    return str(node.tag).endswith(":null")


class _Converter:
    """Turns nodes into text, lists and tables, and notes the line of each."""

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, 0
        self.lines: dict[KeyPath, int] = {(): 1}

    def error(self, code: ErrorCode, node: Node, message: str) -> InputError:
        return InputError(code, f"{self._path}:{node.start_mark.line + 1}: {message}")

    def convert(self, node: Node, location: KeyPath) -> object:
        self._size += _SIZE_OF_A_VALUE + len(node.value)
        if self._size > _MAX_SIZE:
            message = "written out, the aliases pass the limit of 1 MB. Use fewer."
            raise self.error("too-large", node, message)
        if len(location) > _MAX_DEPTH:
            raise self.error("too-large", node, "nested too deeply. Flatten it.")
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, location)
        if isinstance(node, SequenceNode):
            return [self._entry(item, item, (*location, n)) for n, item in enumerate(node.value)]
        return "" if _is_null(node) else node.value.strip()

    def _entry(self, start: Node, value: Node, location: KeyPath) -> object:
        self.lines[location] = start.start_mark.line + 1
        return self.convert(value, location)

    def _convert_mapping(self, node: MappingNode, location: KeyPath) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key_node, value_node in node.value:
            if not isinstance(key := key_node.value, str):
                message = "a list or table stands here as a key. Write a word."
                raise self.error("bad-syntax", key_node, message)
            if key in mapping:
                first = self.lines[(*location, key)]
                message = f"'{key}' is also on line {first}. Keep one of them."
                raise self.error("duplicate", key_node, message)
            mapping[key] = self._entry(key_node, value_node, (*location, key))
        if isinstance(merged := mapping.get("<<"), dict):
            del mapping["<<"]
            return merged | mapping
        return mapping
