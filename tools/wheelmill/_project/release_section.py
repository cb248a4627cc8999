"""The keys under `release` in matrix.yaml."""

import re
from collections.abc import Collection
from typing import Annotated, Self

from packaging.version import Version
from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt, model_validator

from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.errors import InputError
from wheelmill._project import fields
from wheelmill._project.fields import BuildCuda, OneOrMore, PlatformName, Section, Size, Words
from wheelmill._targets.gpus import Arch, gpu_words, parse_targets
from wheelmill._targets.label import AUTO
from wheelmill._targets.templates import CUDA_PLACEHOLDERS, TORCH_PLACEHOLDERS, check_names
from wheelmill._targets.versions import parse_version

PYPI_NAMES = ("pypi", "testpypi")

PAGES = "pages"
PAGE, CATALOG_FILE = "index.html", "wheelmill-index.json"
# The front page lies here where installers read the site's index.html.
FRONT_PAGE_ASIDE = "wheelmill.html"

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


def check_place(place: str, reserved: Collection[str] = ()) -> str:
    """Of a folder or a page in the site, or a template for one."""
    parts = re.sub(r"\{[^{}]*\}", "_", place).split("/")
    if place != "." and not all(re.fullmatch(r"\w[\w.+~=@!-]*", part, re.ASCII) for part in parts):
        raise InputError(
            "bad-value",
            f"'{place}' is no path within the site. Write names of letters, digits and .+-_ with "
            "a slash between them, and none before the first.",
        )
    is_in_a_page = any(part.endswith(".html") for part in parts[:-1])
    if is_in_a_page or parts[0].lower() in (AUTO, CATALOG_FILE, FRONT_PAGE_ASIDE, *reserved):
        message = f"'{place}' is in the way of the site's own files. Choose another name."
        raise InputError("conflict", message)
    return place


def parse_layout(text: str) -> str:
    layout = check_names(text, *_PLACES).removeprefix("./").removesuffix("/") or "."
    if layout.endswith(".html"):
        message = f"'{text}' is a page, and a layout names folders. Give it as find-links."
        raise InputError("bad-value", message)
    return check_place(layout)


def parse_find_links(text: str) -> str:
    page = check_names(text, *_PLACES).removeprefix("./")
    if not page.endswith(".html"):
        page = PAGE if page in ("", ".", "/") else as_folder(page) + PAGE
    return check_place(page)


def parse_under(text: str) -> str:
    folder = text.removeprefix("./").strip("/")
    if not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", folder, re.ASCII):
        raise InputError("bad-value", f"'{text}' is no folder of a site. Write one like whl.")
    return folder


def parse_source(text: str) -> str:
    if not text.strip():
        raise InputError("bad-value", "Name an address, a folder or a page to take over.")
    return check_address(text) if "://" in text and not text.startswith("file:") else text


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
    under: Annotated[str, fields.from_text(parse_under)] | None = None
    layout: Annotated[str, fields.from_text(parse_layout)] | None = None
    find_links: OneOrMore[Annotated[str, fields.from_text(parse_find_links)]] = ()
    take_over: OneOrMore[Annotated[str, fields.from_text(parse_source)]] = ()
    first: Annotated[Version, fields.from_text(parse_version)] | None = None

    def served_at(self, site: str, is_on_pages: bool) -> str:
        """The index's own address, from that of the site. People often write `under` in both."""
        site, under = as_folder(site), as_folder(self.under) if self.under else ""
        return site if site.endswith(f"/{under}") and not is_on_pages else site + under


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
        if self.nightly.folder.lower() in (AUTO, PAGE, CATALOG_FILE, FRONT_PAGE_ASIDE):
            message = "The site has that name already. Choose another."
            raise fields.problem("conflict", message, "nightly", "folder")
        places = (self.index.layout, *self.index.find_links) if self.index else ()
        if any(place and place.split("/")[0] == self.nightly.folder for place in places):
            message = f"'{self.nightly.folder}' is the nightlies' folder. Rename one of the two."
            raise fields.problem("conflict", message, "index")
        return self
