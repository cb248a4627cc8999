"""The JSON Schema of matrix.yaml, for editors. tools/dev/make_reference.py makes it."""

from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from wheelmill._base.errors import InputError
from wheelmill._base.files import write_text

SCHEMA_FILE = "matrix.schema.json"
TITLE = "wheelmill's matrix.yaml"


def schema_text() -> str:
    return files(__package__).joinpath(SCHEMA_FILE).read_text(encoding="utf-8")


def editor_comment(schema: Path) -> str:
    return f"# yaml-language-server: $schema={quote(schema.as_posix())}"


def write_schema(path: Path) -> Path:
    path = path / SCHEMA_FILE if path.is_dir() else path
    if path.exists() and f'"title": "{TITLE}"'.encode() not in path.read_bytes():
        raise InputError(f"{path} is there, and is not wheelmill's schema. Name another file.")
    write_text(path, schema_text())
    return path
