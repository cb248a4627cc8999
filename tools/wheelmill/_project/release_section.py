"""The keys under `release` in matrix.yaml."""

from typing import Annotated, Self

from packaging.version import Version
from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt, model_validator

from wheelmill._base.addresses import check_address
from wheelmill._base.errors import InputError
from wheelmill._project import fields
from wheelmill._project.fields import BuildCuda, OneOrMore, PlatformName, Section, Size, Words
from wheelmill._targets.gpus import Arch, gpu_words, parse_targets
from wheelmill._targets.templates import CUDA_PLACEHOLDERS, TORCH_PLACEHOLDERS
from wheelmill._targets.versions import parse_version

PYPI_NAMES = ("pypi", "testpypi")

PAGES = "pages"

_SLUG = fields.matching(r"\w[\w-]*/(?!\.\.?$)[\w.-]+", "Write the GitHub repository as OWNER/NAME.")

_TAG = fields.matching(r"(\w[\w.-]*)?\{version\}[\w.-]*", 'Write a tag pattern like "v{version}".')

_PLACES = (*CUDA_PLACEHOLDERS, *TORCH_PLACEHOLDERS, "label", "name")
_CRON = fields.matching(r"[\w*/,-]+( +[\w*/,-]+){4}", 'Write a schedule like "17 3 * * *".')
_BY_GPU = BeforeValidator(lambda value: gpu_words(value) if isinstance(value, str) else value)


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
    layout: Annotated[str, fields.template(*_PLACES)] | None = None
    find_links: OneOrMore[Annotated[str, fields.template(*_PLACES)]] = ()
    first: Annotated[Version, fields.from_text(parse_version)] | None = None


class NightlySection(Section):
    schedule: Annotated[str, _CRON] | None = None
    keep: PositiveInt = 14
    folder: Annotated[str, fields.matching(r"\w[\w.-]*", "Write a folder's name.")] = "nightly"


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
    extra_wheels: OneOrMore[str] = ()
    nightly: Annotated[NightlySection, fields.short_for("schedule")] = NightlySection()
    gpu_evidence: Annotated[OneOrMore[Annotated[GpuDemand, fields.short_for("gpu")]], _BY_GPU] = ()
    accept_loss: Annotated[tuple[str, ...], _BY_GPU] = ()

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index and self.index.files == "github" and not self.github:
            message = "The index links to a GitHub release. Add `github: public` under 'release'."
            raise fields.problem("conflict", message, "index", "files")
        return self
