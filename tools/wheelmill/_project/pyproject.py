"""The parts of a pyproject.toml that wheelmill reads. The rest is for other tools to judge."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from pydantic import AliasPath, Field, PlainValidator, ValidationError, model_validator

from wheelmill._base.errors import InputError
from wheelmill._project import fields
from wheelmill._project.fields import OneOrMore, Section, Size, Specifiers, Table, Words
from wheelmill._wheel.record import GpuException

_Model = TypeVar("_Model", bound=Table)
TorchAbi = Literal["stable", "unstable", "none"]


def _gpu_exception(table: object) -> GpuException:
    try:
        return GpuException.from_table(table)
    except InputError as error:
        raise fields.problem(str(error)) from None


class SuiteDeclarations(Section):
    smoke: str | None = None
    gpu_tests: str | None = None
    requires: OneOrMore[str] = ()
    skip_imports: Words[str] = ()


class Declarations(Section):
    torch_abi: TorchAbi | None = None
    torch_headers_only: bool = False
    python_tag: str | None = Field(default=None, pattern=r"^(py3-none|cp3\d+-abi3)$")
    env: dict[str, str] = Field(default_factory=dict)
    pure_env: dict[str, str] | None = None
    toolchain: OneOrMore[str] = ()
    memory_per_job: Size = 3 * 10**9
    gpu_exceptions: tuple[Annotated[GpuException, PlainValidator(_gpu_exception)], ...] = ()
    test: SuiteDeclarations = SuiteDeclarations()

    @model_validator(mode="after")
    def _check_torch(self) -> Self:
        if self.torch_headers_only and self.torch_abi != "stable":
            raise fields.problem('torch-headers-only needs torch-abi = "stable". Set or drop it.')
        return self


def _checked_requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement as error:
        raise InputError(f"'{text}' is not a requirement: {str(error).splitlines()[0]}.") from None
    return text


_Requirements = tuple[Annotated[str, fields.from_text(_checked_requirement)], ...]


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
        location, message = fields.explain(error.errors()[0])
        raise InputError(f"{path}: {'.'.join(map(str, location))}: {message}") from None


def _check_table_names(path: Path, tables: Mapping[str, object]) -> None:
    """No tool would complain of a misspelt table, and all that it declares would be lost."""
    names = list(tables)
    for outer, inner in tables.items():
        if outer.lower() in ("tool", "tools") and isinstance(inner, dict):
            names += [f"{outer}.{key}" for key in inner]
    for name in names:
        is_near = difflib.get_close_matches(name.split(".")[-1].lower(), ["wheelmill"], cutoff=0.88)
        if is_near and name != "tool.wheelmill":
            raise InputError(f"{path}: nothing reads [{name}]. Did you mean [tool.wheelmill]?")
