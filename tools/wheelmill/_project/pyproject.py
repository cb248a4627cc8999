"""The parts of a pyproject.toml that wheelmill reads. The rest is for other tools to judge."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from pydantic import AliasPath, Field, ValidationError

from wheelmill._base.errors import InputError
from wheelmill._project.declarations import Declarations
from wheelmill._project.fields import Specifiers, Table, explain, from_text

_Model = TypeVar("_Model", bound=Table)


def _checked_requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement as error:
        raise InputError(f"'{text}' is not a requirement: {str(error).splitlines()[0]}.") from None
    return text


_Requirements = tuple[Annotated[str, from_text(_checked_requirement)], ...]


class _Project(Table):
    name: str | None = None
    version: str | None = None
    dependencies: _Requirements = ()
    requires_python: Specifiers = SpecifierSet()


class _BuildSystem(Table):
    # What the setup.py of a project that declares no build system takes for granted.
    requires: _Requirements = ("setuptools", "wheel", "packaging")


class Config(Table):
    """Any TOML file with a [tool.wheelmill] table."""

    declared: Declarations = Field(
        default=Declarations(), validation_alias=AliasPath("tool", "wheelmill")
    )


class Pyproject(Config):
    project: _Project = _Project()
    build_system: _BuildSystem = _BuildSystem()
    py_api: str | None = Field(
        default=None, validation_alias=AliasPath("tool", "scikit-build", "wheel", "py-api")
    )


def read_toml(path: Path, model: type[_Model]) -> _Model:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it.") from None
    _check_table_names(path, tables)
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        location, message = explain(error.errors()[0])
        raise InputError(f"{path}: {'.'.join(map(str, location))}: {message}") from None


def _check_table_names(path: Path, tables: Mapping[str, object]) -> None:
    """No tool would complain of a misspelt table, and all that it declares would be lost."""
    names = list(tables)
    for outer, inner in tables.items():
        if outer.lower() in ("tool", "tools") and isinstance(inner, dict):
            names += [f"{outer}.{key}" for key in inner]
    for name in names:
        is_near = difflib.get_close_matches(name.split(".")[-1].lower(), ["wheelmill"], cutoff=0.85)
        if is_near and name != "tool.wheelmill":
            raise InputError(f"{path}: nothing reads [{name}]. Did you mean [tool.wheelmill]?")
