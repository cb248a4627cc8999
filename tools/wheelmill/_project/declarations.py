"""The `[tool.wheelmill]` table of a package's pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationError

from wheelmill._base.errors import InputError
from wheelmill._project.fields import Section, Size, problem
from wheelmill._wheel.record import GpuException


def _gpu_exception(table: object) -> GpuException:
    try:
        return GpuException.from_table(table)
    except InputError as error:
        raise problem(str(error)) from None


class TestDeclarations(Section):
    __test__ = False

    smoke: str | None = None
    gpu_tests: str | None = None
    requires: tuple[str, ...] = ()
    skip_imports: tuple[str, ...] = ()


class Declarations(Section):
    torch_abi: Literal["stable", "unstable", "none"] | None = None
    torch_headers_only: bool = False
    python_tag: str | None = Field(None, pattern=r"^(py3-none|cp3\d+-abi3)$")
    env: dict[str, str] = Field(default_factory=dict)
    pure_env: dict[str, str] | None = None
    toolchain: tuple[str, ...] = ()
    memory_per_job: Size = 3 * 10**9
    gpu_exceptions: tuple[Annotated[GpuException, PlainValidator(_gpu_exception)], ...] = ()
    test: TestDeclarations = TestDeclarations()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it.") from None


def read_declarations(path: Path, pyproject: dict[str, Any]) -> Declarations:
    tools = pyproject.get("tool")
    table = tools.get("wheelmill", {}) if isinstance(tools, dict) else {}
    try:
        declared = Declarations.model_validate(table)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(["tool.wheelmill", *map(str, details["loc"])])
        raise InputError(f"{path}: {key}: {details['msg']}") from None
    if declared.torch_headers_only and declared.torch_abi != "stable":
        raise InputError(f'{path}: torch-headers-only needs torch-abi = "stable". Set or drop it.')
    return declared
