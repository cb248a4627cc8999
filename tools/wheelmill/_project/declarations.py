"""The `[tool.wheelmill]` table of a package's pyproject.toml."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from wheelmill._base.errors import InputError
from wheelmill._project.fields import Section, Size, Words, as_list, problem
from wheelmill._wheel.record import GpuException

TorchAbi = Literal["stable", "unstable", "none"]
_OneOrMore = Annotated[tuple[str, ...], BeforeValidator(as_list)]


def _gpu_exception(table: object) -> GpuException:
    try:
        return GpuException.from_table(table)
    except InputError as error:
        raise problem(str(error)) from None


class TestDeclarations(Section):
    __test__ = False

    smoke: str | None = None
    gpu_tests: str | None = None
    requires: _OneOrMore = ()
    skip_imports: Words[str] = ()


class Declarations(Section):
    torch_abi: TorchAbi | None = None
    torch_headers_only: bool = False
    python_tag: str | None = Field(default=None, pattern=r"^(py3-none|cp3\d+-abi3)$")
    env: dict[str, str] = Field(default_factory=dict)
    pure_env: dict[str, str] | None = None
    toolchain: _OneOrMore = ()
    memory_per_job: Size = 3 * 10**9
    gpu_exceptions: tuple[Annotated[GpuException, PlainValidator(_gpu_exception)], ...] = ()
    test: TestDeclarations = TestDeclarations()

    @model_validator(mode="after")
    def _check_torch(self) -> Self:
        if self.torch_headers_only and self.torch_abi != "stable":
            raise problem('torch-headers-only needs torch-abi = "stable". Set or drop it.')
        return self
