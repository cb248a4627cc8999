"""The `[tool.wheelmill]` table of a package's pyproject.toml."""

from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from wheelmill._base.errors import InputError
from wheelmill._project.fields import OneOrMore, Section, Size, Words, problem
from wheelmill._wheel.record import GpuException

TorchAbi = Literal["stable", "unstable", "none"]


def _gpu_exception(table: object) -> GpuException:
    try:
        return GpuException.from_table(table)
    except InputError as error:
        raise problem(str(error)) from None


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
            raise problem('torch-headers-only needs torch-abi = "stable". Set or drop it.')
        return self
