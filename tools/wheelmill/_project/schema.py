"""The keys of matrix.yaml."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from wheelmill._base.errors import suggest
from wheelmill._project.document import split_words
from wheelmill._project.fields import (
    BuildCuda,
    Glibc,
    GroupName,
    PlatformName,
    Python,
    Section,
    Size,
    Specifiers,
    TargetList,
    TorchVersion,
    Words,
    as_list,
    problem,
)
from wheelmill._project.release_schema import ReleaseSection
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import ALL

SCHEMA = "1"
DEFAULT_GLIBC = "2.28"
# The oldest release whose headers can target an older torch.
DEFAULT_TORCH = "2.10.0"


def _path_alone(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


def _ungrouped(value: Any) -> Any:
    return value if isinstance(value, dict) else {ALL: value}


def _every_cuda_by_default(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: "" if str(cuda).lower() == ALL else cuda for name, cuda in value.items()}
    names = split_words(value)
    assert isinstance(names, list)
    return {str(name): "" for name in names}


class PackageEntry(Section):
    path: str = Field(min_length=1)
    python: Words[Python] = ()
    torch: Words[TorchVersion] = ()
    env: dict[str, str] = Field(default_factory=dict)
    toolchain: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()


class Exclusion(Section):
    """Matches a wheel when each key that it gives does."""

    package: Words[str] = ()
    cuda: Words[BuildCuda] = ()
    groups: Words[str] = Field((), alias="gpus")
    platform: Words[PlatformName] = ()
    python: Words[Python] = ()
    torch: Words[TorchVersion] = ()


class TorchSection(Section):
    supported: Specifiers | None = None
    build: TorchVersion | None = None


class SizeSection(Section):
    group: Size | None = None
    all: Size | None = None


class DefaultVariant(Section):
    cuda: BuildCuda
    group: str = Field(ALL, alias="gpus")


class TestEntry(Section):
    __test__ = False

    python: Python
    torch: TorchVersion | None = None


class Spec(Section):
    schema_version: str = Field(SCHEMA, alias="schema")
    packages: Annotated[
        tuple[Annotated[PackageEntry, BeforeValidator(_path_alone)], ...],
        BeforeValidator(as_list),
    ]
    cuda: Words[BuildCuda]
    groups: Annotated[dict[GroupName, TargetList], BeforeValidator(_ungrouped)] = Field(
        alias="gpus"
    )
    exclude: Annotated[tuple[Exclusion, ...], BeforeValidator(as_list)] = ()
    # An empty tuple of versions stands for all of them.
    platforms: Annotated[
        dict[PlatformName, Words[BuildCuda]], BeforeValidator(_every_cuda_by_default)
    ] = Field("linux-x86_64", validate_default=True)
    glibc: Glibc = DEFAULT_GLIBC
    engine: Literal["native", "cibuildwheel"] = "native"
    torch: TorchSection = TorchSection()
    size: SizeSection = SizeSection()
    default: DefaultVariant | None = None
    tests: Annotated[tuple[TestEntry, ...], BeforeValidator(as_list)] = ()
    release: ReleaseSection = ReleaseSection()

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        lists = {"packages": self.packages, "cuda": self.cuda, "gpus": self.groups}
        for key, entries in {**lists, "platforms": self.platforms}.items():
            if not entries:
                raise problem(f"'{key}' is empty. List at least one.", key)
        for index, cuda in enumerate(self.cuda):
            if cuda in self.cuda[:index]:
                raise problem(f"CUDA {cuda} is listed twice. Remove one.", "cuda", index)
        if ALL in self.groups and len(self.groups) > 1:
            message = f"'{ALL}' names the wheel that holds every group. Rename this group."
            raise problem(message, "gpus", ALL)
        for platform, versions in self.platforms.items():
            self._check_names(versions, (), "platforms", str(platform))
        for index, exclusion in enumerate(self.exclude):
            if not exclusion.model_fields_set:
                raise problem("This would exclude every wheel. Add a key.", "exclude", index)
            self._check_names(exclusion.cuda, exclusion.groups, "exclude", index)
        if self.default:
            self._check_names((self.default.cuda,), (self.default.group,), "default")
        for index, pair in enumerate(self.tests):
            if pair.torch and self.torch.supported and pair.torch not in self.torch.supported:
                message = f"torch {pair.torch} is outside '{self.torch.supported}'. Change either."
                raise problem(message, "tests", index, "torch")
        return self

    def _check_names(
        self, versions: tuple[Cuda, ...], groups: tuple[str, ...], *location: str | int
    ) -> None:
        for cuda in versions:
            if cuda not in self.cuda:
                message = f"CUDA {cuda} is not under 'cuda'. Add it there, or remove it here."
                raise problem(message, *location, "cuda")
        for group in groups:
            if group not in (known := {**self.groups, ALL: ()}):
                message = f"There is no GPU group '{group}'. {suggest(group, known)}"
                raise problem(message, *location, "gpus")
