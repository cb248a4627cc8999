"""Read matrix.yaml. Every complaint gives the file, the line and what to write instead."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from wheelmill._base.errors import InputError
from wheelmill._project.document import Document, read_document
from wheelmill._project.fields import explain
from wheelmill._project.schema import Spec
from wheelmill._targets.label import ALL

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
    if not re.fullmatch(r"1(\.0)*", schema := str(document.data.get("schema", 1))):
        message = f"This wheelmill reads schema 1, not '{schema}'. Upgrade wheelmill, or write 1."
        raise document.error(("schema",), message)
    try:
        return Matrix(Spec.model_validate(document.data), document)
    except ValidationError as error:
        complaints = []
        for location, message in map(explain, error.errors()):
            if location[:2] == ("gpus", ALL) and location[:2] not in document.lines:
                location = ("gpus", *location[2:])  # a plain list, which stands for that group
            complaints.append(f"{document.where(location)}: {message}")
        raise InputError("\n".join(dict.fromkeys(complaints))) from None
