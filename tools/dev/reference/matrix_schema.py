"""The JSON Schema of matrix.yaml. Its shape is the code's, and its words are the manual's."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from wheelmill._project.matrix import TITLE
from wheelmill._project.schema import Spec

Node = dict[str, Any]
# wheelmill reads every value as it was typed. An editor takes 12.8 for a number.
_TEXT = ("string", "number", "boolean")
_KEY_TABLE = re.compile(r"^\| Key \| Meaning .*\n.*\n((?:\|.*\n)+)", re.MULTILINE)
_KEYS_UNDER = {"matrix.md": "", "pyproject.md": "packages."}


class _WithShortForms(GenerateJsonSchema):
    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        """On a key, such a validator lets words or one entry stand for a list or a table."""
        full = super().function_before_schema(schema)
        if "properties" in full:
            return full
        forms = [full, {"type": "string"}]
        if "items" in full:
            forms.append(full["items"])
        if "additionalProperties" in full:
            forms.append({"type": "array", "items": {"type": "string"}})
        return {"anyOf": forms}


def text(pages: Path) -> str:
    meanings = dict(_meanings(pages))
    shape = Spec.model_json_schema(schema_generator=_WithShortForms)
    writer = _Writer(shape["$defs"], meanings)
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": TITLE}
    schema |= writer.node(shape, "")
    if unknown := meanings.keys() - writer.keys:
        raise SystemExit(f"The manual has keys that the code lacks: {', '.join(sorted(unknown))}")
    return json.dumps(schema, indent=1) + "\n"


def _meanings(pages: Path) -> Iterator[tuple[str, str]]:
    for page, prefix in _KEYS_UNDER.items():
        for rows in _KEY_TABLE.findall((pages / page).read_text(encoding="utf-8")):
            for row in re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", rows).splitlines():
                key, meaning, *default = (cell.strip() for cell in row.strip("|").split("|"))
                said = f"{meaning} Default: {default[0]}." if any(default) else meaning
                yield prefix + key.strip("`"), said


class _Writer:
    """Merges the forms of each value into one node, about which editors complain more clearly."""

    def __init__(self, definitions: Mapping[str, Node], meanings: Mapping[str, str]) -> None:
        self._definitions, self._meanings = definitions, meanings
        self.keys: set[str] = set()

    def node(self, shape: Node, path: str, is_optional: bool = False) -> Node:
        node: Node = {}
        types, choices, is_free = ["null"] if is_optional else [], [], False
        for form in self._forms(shape):
            kind = form["type"]
            choices += form.get("enum", [])
            is_free |= kind == "string" and "enum" not in form
            types += _TEXT if kind == "string" and "enum" not in form else [kind]
            if kind == "array":
                node["items"] = self.node(form["items"], path)
            elif kind == "object":
                node |= self._table(form, path)
        if choices:
            node |= {"examples": choices} if is_free else {"enum": choices + [None] * is_optional}
        return {"type": sorted(set(types)), **node}

    def _forms(self, shape: Node) -> Iterator[Node]:
        if "$ref" in shape:
            shape = self._definitions[shape["$ref"].rpartition("/")[2]]
        if "anyOf" not in shape:
            yield shape
        for form in shape.get("anyOf", ()):
            yield from self._forms(form)

    def _table(self, form: Node, path: str) -> Node:
        values, required = form.get("additionalProperties", {}), form.get("required", [])
        allowed_names = form.get("propertyNames", {}).get("enum", ())
        named: Node = form.get("properties", dict.fromkeys(allowed_names, values))
        if not named:
            return {"additionalProperties": self.node(values, path, is_optional=True)}
        properties = {}
        for name, shape in named.items():
            key = f"{path}.{name}".lstrip(".")
            key = key.replace("packages.for-cuda.", "packages.")  # which takes the same keys
            if key not in self._meanings:
                raise SystemExit(f"The key {key} has no row in the manual. Add one.")
            self.keys.add(key)
            value = self.node(shape, key, is_optional=name not in required)
            properties[name] = {"description": self._meanings[key], **value}
        return {"properties": properties, "required": required, "additionalProperties": False}
