"""Read matrix.yaml. Every complaint gives the file, the line and what to write instead."""

import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from pydantic import ValidationError

from wheelmill._base.calls import Written, public
from wheelmill._base.errors import ErrorCode, InputError
from wheelmill._base.files import AnyPath, write_text
from wheelmill._project.document import Document, read_document
from wheelmill._project.fields import explain
from wheelmill._project.schema import Spec
from wheelmill._targets.label import ALL

MATRIX_FILE = Path("matrix.yaml")
SCHEMA_FILE = "matrix.schema.json"
TITLE = "wheelmill's matrix.yaml"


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
    if not re.fullmatch(r"1(\.0)*", number := str(document.data.get("schema", 1))):
        message = f"This wheelmill reads schema 1, not '{number}'. Upgrade wheelmill, or write 1."
        raise document.error("newer-format", ("schema",), message)
    try:
        return Matrix(Spec.model_validate(document.data, context=document.path.parent), document)
    except ValidationError as error:
        complaints: dict[str, ErrorCode] = {}
        for code, location, message in map(explain, error.errors()):
            if location[:2] == ("gpus", ALL) and location[:2] not in document.lines:
                location = ("gpus", *location[2:])  # a plain list, which stands for that group
            complaints[f"{document.where(location)}: {message}"] = code
        raise InputError(next(iter(complaints.values())), "\n".join(complaints)) from None


def schema_text() -> str:
    return files(__package__).joinpath(SCHEMA_FILE).read_text(encoding="utf-8")


def editor_comment(schema: Path) -> str:
    return f"# yaml-language-server: $schema={quote(schema.as_posix())}"


@public
def schema(file: AnyPath = SCHEMA_FILE) -> Written:
    """Write the JSON Schema by which an editor completes matrix.yaml."""
    path = Path(file, SCHEMA_FILE) if Path(file).is_dir() else Path(file)
    if path.exists() and f'"title": "{TITLE}"'.encode() not in path.read_bytes():
        message = f"{path} is there, and is not wheelmill's schema. Name another file."
        raise InputError("would-overwrite", message)
    write_text(path, schema_text())
    return Written(path, f"Begin matrix.yaml with this line:\n\n{editor_comment(path)}")
