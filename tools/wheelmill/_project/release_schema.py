"""The `release:` section of matrix.yaml: where files go, and what must be shown of them first."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from wheelmill._base.addresses import check_address
from wheelmill._base.errors import InputError, suggest
from wheelmill._project.document import split_words
from wheelmill._project.fields import (
    BuildCuda,
    PlatformName,
    Section,
    Size,
    Words,
    from_text,
    problem,
)
from wheelmill._targets.gpus import Arch
from wheelmill._targets.spelling import parse_targets

PYPI_NAMES = ("pypi", "testpypi")
PAGES = "pages"


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise InputError(f"Unknown value '{text}'. {suggest(text, choices)}")
        return text

    return parse


def _address_or(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        return text.lower() if text.lower() in names else check_address(text, alternatives=names)

    return parse


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _parse_slug(text: str) -> str:
    if not re.fullmatch(r"\w[\w-]*/(?!\.\.?$)[\w.-]+", text, re.ASCII):
        raise InputError("Write the GitHub repository as OWNER/NAME.")
    return text


def _parse_tag(text: str) -> str:
    if not re.fullmatch(r"(\w[\w.-]*)?\{version\}[\w.-]*", text, re.ASCII):
        raise InputError(f"'{text}' is not a tag pattern. Write one like \"v{{version}}\".")
    return text


def _parse_gpu(text: str) -> Arch:
    first, *others = {target.arch.plain for target in parse_targets(text)}
    if others:
        raise InputError("Name one GPU here, and add an entry for each other one.")
    return first


def _entries(value: Any) -> Any:
    return [value] if isinstance(value, dict) else split_words(value)


class RepositorySection(Section):
    url: Annotated[str, from_text(_address_or(*PYPI_NAMES))]
    simple: Annotated[str, from_text(_address_or())] | None = None
    files: Annotated[str, from_text(_one_of("default", "all"))] = "default"
    rules: Annotated[str, from_text(_one_of("pypi", "none"))] = "pypi"
    max_size: Size | None = None
    nightly: bool = False

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        if self.url in PYPI_NAMES and self.rules != "pypi":
            raise problem("PyPI enforces its own rules. Remove this key.", "rules")
        return self


class GithubSection(Section):
    state: Annotated[str, from_text(_one_of("public", "draft"))] = "public"
    repository: Annotated[str, from_text(_parse_slug)] | None = None


class IndexSection(Section):
    folder: str = Field("site", min_length=1)
    url: Annotated[str, from_text(_address_or(PAGES))] | None = None
    files: Annotated[str, from_text(_one_of("beside", "github"))] = "beside"


class GpuDemand(Section):
    """Each wheel with machine code for `gpu` must have run on one. The other keys narrow that."""

    gpu: Annotated[Arch, from_text(_parse_gpu)]
    cuda: Words[BuildCuda] = ()
    platform: Words[PlatformName] = ()


class ReleaseSection(Section):
    tag: Annotated[str, from_text(_parse_tag)] = "v{version}"
    repository: Annotated[RepositorySection | None, _short_for("url")] = None
    github: Annotated[GithubSection | None, _short_for("state")] = None
    index: Annotated[IndexSection | None, _short_for("folder")] = None
    gpu_evidence: Annotated[
        tuple[Annotated[GpuDemand, _short_for("gpu")], ...], BeforeValidator(_entries)
    ] = ()
    accept_loss: Words[str] = ()

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index and self.index.files == "github" and not self.github:
            message = "The index links to a GitHub release. Add `github: public` under 'release'."
            raise problem(message, "index", "files")
        return self
