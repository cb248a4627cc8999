"""The keys of matrix.yaml."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from packaging.version import Version
from pydantic import BeforeValidator, Field, PlainValidator, model_validator
from pydantic_core.core_schema import ValidationInfo

from wheelmill._base.addresses import check_address
from wheelmill._base.errors import InputError, suggest
from wheelmill._base.units import split_words
from wheelmill._project import fields
from wheelmill._project.address import names_a_source
from wheelmill._project.fields import (
    BuildCuda,
    OneOrMore,
    PlatformName,
    Python,
    Section,
    Size,
    Words,
    problem,
)
from wheelmill._project.pyproject import Declarations
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, Target, gpu_words, parse_targets
from wheelmill._targets.hosting import check_template
from wheelmill._targets.label import ALL, CUSTOM, PURE, Label
from wheelmill._targets.platform import Platform, parse_platform
from wheelmill._targets.versions import parse_version

PYPI_NAMES = ("pypi", "testpypi")
PAGES = "pages"
_SLUG = fields.matching(r"\w[\w-]*/(?!\.\.?$)[\w.-]+", "Write the GitHub repository as OWNER/NAME.")
_TAG = fields.matching(r"(\w[\w.-]*)?\{version\}[\w.-]*", 'Write a tag pattern like "v{version}".')
_BY_GPU = BeforeValidator(lambda value: gpu_words(value) if isinstance(value, str) else value)
DEFAULT_GLIBC = "2.28"
# The oldest release whose headers can target an older torch.
DEFAULT_TORCH = "2.10.0"
_RESERVED = {
    ALL: "the wheel that holds every group",
    CUSTOM: "a wheel for an overridden GPU list, which is never published",
    PURE: "the wheel with no GPU code",
}
_Glibc = Annotated[str, fields.matching(r"2\.(17|28|34|39)", "Use glibc 2.17, 2.28, 2.34 or 2.39.")]
_GroupName = Annotated[
    str, fields.matching("[a-z][a-z0-9]*", "'{text}' is not a group name. Use a-z and 0-9.")
]


def _address_or(*names: str) -> PlainValidator:
    return fields.from_text(
        lambda text: text.lower() if text.lower() in names else check_address(text, names)
    )


def _parse_gpu(text: str) -> Arch:
    first, *others = {target.arch.plain for target in parse_targets(text)}
    if others:
        raise InputError("ambiguous", "Name one GPU here, and add an entry for each other one.")
    return first


class RepositorySection(Section):
    url: Annotated[str, _address_or(*PYPI_NAMES)]
    simple: Annotated[str, _address_or()] | None = None
    files: Annotated[str, fields.one_of("default", "all")] = "default"
    rules: Annotated[str, fields.one_of("pypi", "none")] = "pypi"
    max_size: Size | None = None
    nightly: bool = False

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        if self.url in PYPI_NAMES and self.rules != "pypi":
            message = "PyPI enforces its own rules. Remove this key."
            raise fields.problem("conflict", message, "rules")
        return self


class GithubSection(Section):
    state: Annotated[str, fields.one_of("public", "draft")] = "public"
    repository: Annotated[str, _SLUG] | None = None


class IndexSection(Section):
    folder: str = Field("site", min_length=1)
    url: Annotated[str, _address_or(PAGES)] | None = None
    files: Annotated[str, fields.one_of("beside", "github")] = "beside"
    auto: bool = True
    first: Annotated[Version, fields.from_text(parse_version)] | None = None


class GpuDemand(Section):
    """Each wheel with machine code for `gpu` must have run on one. The other keys narrow that."""

    gpu: Annotated[Arch, fields.from_text(_parse_gpu)]
    cuda: Words[BuildCuda] = ()
    platform: Words[PlatformName] = ()


class ReleaseSection(Section):
    tag: Annotated[str, _TAG] = "v{version}"
    version: Annotated[Version, fields.from_text(parse_version)] | None = None
    repository: Annotated[RepositorySection | None, fields.short_for("url")] = None
    github: Annotated[GithubSection | None, fields.short_for("state")] = None
    index: Annotated[IndexSection | None, fields.short_for("folder")] = None
    gpu_evidence: Annotated[OneOrMore[Annotated[GpuDemand, fields.short_for("gpu")]], _BY_GPU] = ()
    accept_loss: Annotated[tuple[str, ...], _BY_GPU] = ()

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index and self.index.files == "github" and not self.github:
            message = "The index links to a GitHub release. Add `github: public` under 'release'."
            raise fields.problem("conflict", message, "index", "files")
        return self


def _cudas_by_platform(value: Any) -> Any:
    """An empty list comes out for a platform that has every CUDA version."""
    if not isinstance(value, dict):
        return {str(name): [] for name in split_words(value)}
    seen: dict[Platform, object] = {}
    for name, cudas in value.items():
        if cudas == []:
            message = f"{name} has no CUDA version. List some, write all, or remove it."
            raise problem("bad-value", message, name)
        with suppress(InputError):  # an unknown name gets its error later
            if seen.setdefault(parse_platform(name), cudas) != cudas:
                message = f"{parse_platform(name)} is listed twice. Keep one of them."
                raise problem("duplicate", message, name)
    return {name: [] if str(cudas).lower() == ALL else cudas for name, cudas in value.items()}


class PackageEntry(Declarations):
    """A package, and what the matrix lays over its own [tool.wheelmill]."""

    path: str | None = None
    source: str | None = None  # somebody else's project
    python: Words[Python] = ()
    torch: Words[fields.TorchVersion] = ()
    patches: OneOrMore[str] = ()
    extra_sources: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if bool(self.path) == bool(self.source):
            message = "Give either 'path', a folder, or 'source', like NAME==VERSION."
            raise problem("conflict", message)
        return self


def _entry_of_text(value: Any, info: ValidationInfo) -> Any:
    """The context is the matrix's folder."""
    if isinstance(value, dict):
        return value
    is_source = isinstance(value, str) and names_a_source(value, info.context or Path())
    return {"source" if is_source else "path": value}


class Exclusion(Section):
    """Matches a wheel when each key that it gives does."""

    package: Words[str] = ()
    cuda: Words[BuildCuda] = ()
    groups: Words[str] = Field((), alias="gpus")
    platform: Words[fields.PlatformName] = ()
    python: Words[Python] = ()
    torch: Words[fields.TorchVersion] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_lists(cls, table: Any) -> Any:
        for key, value in table.items() if isinstance(table, dict) else ():
            if not split_words(value):
                message = f"'{key}' is empty. List what to exclude, or remove the key."
                raise problem("bad-value", message, key)
        return table


class TorchSection(Section):
    supported: fields.Specifiers | None = None
    build: fields.TorchVersion | None = None
    index: Annotated[str, fields.from_text(check_template)] | None = None


class SizeSection(Section):
    group: fields.Size | None = None
    all: fields.Size | None = None


class DefaultVariant(Section):
    cuda: BuildCuda
    group: str = Field(ALL, alias="gpus")


class PairEntry(Section):
    python: Python
    torch: fields.TorchVersion | None = None


class Spec(Section):
    schema_version: str = Field("1", alias="schema")
    packages: OneOrMore[Annotated[PackageEntry, BeforeValidator(_entry_of_text)]]
    cuda: Words[BuildCuda]
    groups: Annotated[dict[_GroupName, fields.TargetList], fields.short_for(ALL)] = Field(
        alias="gpus"
    )
    exclude: OneOrMore[Exclusion] = ()
    platforms: Annotated[
        dict[fields.PlatformName, Words[BuildCuda]], BeforeValidator(_cudas_by_platform)
    ] = Field("linux-x86_64", validate_default=True)
    glibc: _Glibc = DEFAULT_GLIBC
    engine: Literal["native", "cibuildwheel"] = "native"
    torch: TorchSection = TorchSection()
    size: SizeSection = SizeSection()
    default: DefaultVariant | None = None
    tests: OneOrMore[PairEntry] = ()
    release: ReleaseSection = ReleaseSection()

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        lists = {"packages": self.packages, "cuda": self.cuda, "gpus": self.groups}
        for key, entries in {**lists, "platforms": self.platforms}.items():
            if not entries:
                raise problem("bad-value", f"'{key}' is empty. List at least one.", key)
        for index, cuda in enumerate(self.cuda):
            if cuda in self.cuda[:index]:
                message = f"CUDA {cuda} is listed twice. Remove one."
                raise problem("duplicate", message, "cuda", index)
        for name, targets in self.groups.items():
            self._check_group(name, targets)
        for platform, versions in self.platforms.items():
            self._check_names(versions, (), "platforms", str(platform))
        for index, exclusion in enumerate(self.exclude):
            if not exclusion.model_fields_set:
                message = "This would exclude every wheel. Add a key."
                raise problem("bad-value", message, "exclude", index)
            self._check_names(exclusion.cuda, exclusion.groups, "exclude", index)
        if self.default:
            self._check_names((self.default.cuda,), (self.default.group,), "default")
        for index, pair in enumerate(self.tests):
            if pair.torch and self.torch.supported and pair.torch not in self.torch.supported:
                message = f"torch {pair.torch} is outside '{self.torch.supported}'. Change either."
                raise problem("conflict", message, "tests", index, "torch")
        return self

    def _check_names(
        self, versions: tuple[Cuda, ...], groups: tuple[str, ...], *location: str | int
    ) -> None:
        for cuda in versions:
            if cuda not in self.cuda:
                message = f"CUDA {cuda} is not under 'cuda'. Add it there, or remove it here."
                raise problem("unknown-name", message, *location, "cuda")
        for group in groups:
            if group not in (known := {**self.groups, ALL: ()}):
                message = f"There is no GPU group '{group}'. {suggest(group, known)}"
                raise problem("unknown-name", message, *location, "gpus")

    def _check_group(self, name: str, targets: tuple[Target, ...]) -> None:
        """Users choose a wheel by its label, so the name that goes there must be true."""
        label = Label.of(self.cuda[0], name, targets, None)
        if name in (CUSTOM, PURE) or (name == ALL and len(self.groups) > 1):
            message = f"'{name}' names {_RESERVED[name]}. Rename this group."
            raise problem("bad-value", message, "gpus", name)
        if lacking := label.gpus_left_out_of(targets):
            message = f"The name {name} promises GPU {lacking[0]}, on which this list does not run."
            raise problem("conflict", f"{message} Add that GPU, or rename the group.", "gpus", name)
