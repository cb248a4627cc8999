"""Read matrix.yaml. Every complaint gives the file, the line and what to write instead."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from wheelmill._base.errors import InputError
from wheelmill._project.document import Document, read_document
from wheelmill._project.schema import SCHEMA, Spec

MATRIX_FILE = Path("matrix.yaml")


@dataclass(frozen=True)
class Matrix:
    spec: Spec
    document: Document

    @property
    def root(self) -> Path:
        return self.document.path.absolute().parent


def load_matrix(path: Path) -> Matrix:
    return parse_matrix(read_document(path))


def parse_matrix(document: Document) -> Matrix:
    if (schema := document.data.get("schema", SCHEMA)) != SCHEMA:
        message = f"This wheelmill reads schema {SCHEMA}, not '{schema}'. Upgrade wheelmill."
        raise document.error(("schema",), message)
    try:
        return Matrix(Spec.model_validate(document.data), document)
    except ValidationError as error:
        complaints = (_describe(document, details) for details in error.errors())
        raise InputError("\n".join(dict.fromkeys(complaints))) from None


def _describe(document: Document, details: ErrorDetails) -> str:
    location = (*details["loc"], *details.get("ctx", {}).get("inside", ()))
    key = next((part for part in reversed(location) if isinstance(part, str)), "")
    match details["type"]:
        case "problem":
            message = details["msg"]
        case "missing":
            message = f"The key '{key}' is missing. Add it."
        case "model_type" | "dict_type":
            message = f"'{key}' takes `key: value` entries, not {details['input']!r}."
        case "tuple_type":
            message = f"'{key}' takes a list, like [a, b]."
        case _:
            message = f"'{key}': {details['msg']}."
    if location[:2] == ("gpus", "all") and location[:2] not in document.lines:
        location = ("gpus", *location[2:])
    return f"{document.where(location)}: {message}"
