"""The keys of matrix.yaml."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core.core_schema import ValidationInfo

from wheelmill._base.errors import InputError, suggest
from wheelmill._base.files import digest
from wheelmill._base.units import split_words
from wheelmill._project import fields
from wheelmill._project.address import names_a_source
from wheelmill._project.ci_section import CiSection, Shards
from wheelmill._project.document import KeyPath
from wheelmill._project.fields import (
    BuildCuda,
    OneOrMore,
    Python,
    Section,
    Words,
    problem,
)
from wheelmill._project.pyproject import Declarations, overlaid
from wheelmill._project.release_section import ReleaseSection
from wheelmill._targets.cuda import CPU, Cuda, cuda_text, parse_cuda_or_cpu
from wheelmill._targets.gpus import Target
from wheelmill._targets.hosting import check_template
from wheelmill._targets.label import ALL, CUSTOM, PURE, Label
from wheelmill._targets.platform import Platform, parse_platform
from wheelmill._targets.templates import CUDA_PLACEHOLDERS, TORCH_PLACEHOLDERS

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


# These choose which wheels there are, or how they are named or tested, and change none.
_NOT_IN_RECIPE = {"path", "source", "python", "torch", "patches", "extra_sources", "test"}
_NOT_IN_RECIPE |= {"name", "label", "for_cuda", "shards"}
_AXES = (*CUDA_PLACEHOLDERS, *TORCH_PLACEHOLDERS)
_LabelTemplate = Annotated[str, fields.template(*_AXES)]
_Groups = Annotated[dict[_GroupName, fields.TargetList], fields.short_for(ALL)]
# A key that stands for CUDA versions: "12.8", "12" for every 12.x, "cpu", or several of these.
_Cudas = Annotated[
    tuple[Cuda | None, ...],
    fields.from_text(lambda text: tuple(map(parse_cuda_or_cpu, split_words(text)))),
]


def _is_among(cuda: Cuda | None, cudas: tuple[Cuda | None, ...]) -> bool:
    return any(cuda.agrees_with(each) if cuda and each else cuda == each for each in cudas)


def _with_distinct_keys(table: Any) -> Any:
    """Two spellings of one key, such as 12.8 and cu128, would leave only the later."""
    seen: dict[object, object] = {}
    for key in table if isinstance(table, dict) else ():
        with suppress(InputError):  # an unknown version gets its error later
            cudas = tuple(map(parse_cuda_or_cpu, split_words(key)))
            if (first := seen.setdefault(cudas, key)) != key:
                raise problem("duplicate", f"'{first}' means the same. Keep one of them.", key)
    return table


_EACH_ONCE = BeforeValidator(_with_distinct_keys)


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


class Overlay(Declarations):
    """What the matrix lays over a package's own [tool.wheelmill]."""

    name: Annotated[str, fields.template("name", *_AXES)] | None = None
    label: _LabelTemplate | None = None


class PackageEntry(Overlay):
    path: str | None = None
    source: str | None = None  # somebody else's project
    python: Words[Python] = ()
    torch: Words[fields.TorchVersion] = ()
    shards: Shards = None
    patches: OneOrMore[str] = ()
    extra_sources: dict[str, str] = Field(default_factory=dict)
    for_cuda: Annotated[dict[_Cudas, Overlay], _EACH_ONCE] = Field(default_factory=dict)

    def overlaid_for(self, cuda: Cuda | None) -> Self:
        """With what `for-cuda` says of that version laid over it, in the order of writing."""
        overlays = (each for cudas, each in self.for_cuda.items() if _is_among(cuda, cudas))
        return reduce(overlaid, overlays, self)

    def settings_hash(self) -> str:
        """Of only those that are given, so that a new key changes no earlier hash."""
        names = self.model_fields_set - _NOT_IN_RECIPE
        return digest(sorted((name, getattr(self, name)) for name in names))

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if bool(self.path) == bool(self.source):
            message = "Give either 'path', a folder, or 'source', like NAME==VERSION."
            raise problem("conflict", message)
        if any(each.model_fields_set & {"pure", "pure_env"} for each in self.for_cuda.values()):
            message = "The pure wheel has no CUDA version. Move its keys out of 'for-cuda'."
            raise problem("conflict", message, "for-cuda")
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
    pin: Annotated[str, fields.one_of("exact", "minor")] | None = None


class SizeSection(Section):
    group: fields.Size | None = None
    all: fields.Size | None = None


class CudaSection(Section):
    groups: _Groups = Field(alias="gpus")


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
    groups: _Groups = Field(default_factory=dict, alias="gpus")
    for_cuda: Annotated[dict[_Cudas, CudaSection], _EACH_ONCE] = Field(default_factory=dict)
    label: _LabelTemplate | None = None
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
    ci: CiSection = CiSection()
    release: ReleaseSection = ReleaseSection()

    @property
    def cudas(self) -> tuple[Cuda | None, ...]:
        """With None for the wheel that macOS gets, whether `cuda` lists cpu or not."""
        has_macos = any(platform.is_macos for platform in self.platforms)
        return tuple(dict.fromkeys((*self.cuda, None))) if has_macos else self.cuda

    def cudas_on(self, platform: Platform) -> tuple[Cuda | None, ...]:
        return (None,) if platform.is_macos else self.platforms[platform] or self.cuda

    def groups_of(self, cuda: Cuda | None) -> dict[str, tuple[Target, ...]]:
        own = [each.groups for cudas, each in self.for_cuda.items() if _is_among(cuda, cudas)]
        return [self.groups, *own][-1] if cuda else {CPU: ()}

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        lists = {"packages": self.packages, "cuda": self.cuda, "platforms": self.platforms}
        for key, entries in lists.items():
            if not entries:
                raise problem("bad-value", f"'{key}' is empty. List at least one.", key)
        for index, cuda in enumerate(self.cuda):
            if cuda in self.cuda[:index]:
                message = f"CUDA {cuda_text(cuda)} is listed twice. Remove one."
                raise problem("duplicate", message, "cuda", index)
            if not self.groups_of(cuda):
                if "groups" in self.model_fields_set:
                    raise problem("bad-value", "'gpus' is empty. List at least one.", "gpus")
                message = f"CUDA {cuda} has no GPUs. The key 'gpus' is missing. Add it."
                raise problem("missing-key", message, "gpus")
        for groups in (self.groups, *(each.groups for each in self.for_cuda.values())):
            for name in groups:
                _check_group(
                    name, groups, ("gpus", name) if groups is self.groups else ("for-cuda",)
                )
        self._check_cudas(self.for_cuda, "for-cuda")
        for index, entry in enumerate(self.packages):
            self._check_cudas(entry.for_cuda, "packages", index, "for-cuda")
        for platform, versions in self.platforms.items():
            if platform.is_macos and any(versions):
                message = f"macOS has no CUDA. Write `{platform}: cpu`."
                raise problem("conflict", message, "platforms", str(platform))
            if lacking := [c for c in versions if c not in self.cuda and not platform.is_macos]:
                raise _not_under_cuda(lacking[0], "platforms", str(platform))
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
        self, versions: tuple[Cuda | None, ...], groups: tuple[str, ...], *location: str | int
    ) -> None:
        for cuda in versions:
            if cuda not in self.cudas:
                raise _not_under_cuda(cuda, *location)
        for group in groups:
            known = dict.fromkeys([*(g for cuda in self.cudas for g in self.groups_of(cuda)), ALL])
            if group not in known:
                message = f"There is no GPU group '{group}'. {suggest(group, known)}"
                raise problem("unknown-name", message, *location, "gpus")

    def _check_cudas(self, keys: Iterable[tuple[Cuda | None, ...]], *location: str | int) -> None:
        for named in chain.from_iterable(keys):
            if not any(_is_among(cuda, (named,)) for cuda in self.cudas):
                self._check_names((named,), (), *location)


def _not_under_cuda(cuda: Cuda | None, *location: str | int) -> Exception:
    message = f"CUDA {cuda_text(cuda)} is not under 'cuda'. Add it there, or remove it here."
    return problem("unknown-name", message, *location, "cuda")


def _check_group(name: str, groups: Mapping[str, tuple[Target, ...]], location: KeyPath) -> None:
    """Users choose a wheel by its label, so the name that goes there must be true."""
    if name in (CUSTOM, PURE) or (name == ALL and len(groups) > 1):
        message = f"'{name}' names {_RESERVED[name]}. Rename this group."
        raise problem("bad-value", message, *location)
    if lacking := Label(name).gpus_left_out_of(groups[name]):
        message = f"The name {name} promises GPU {lacking[0]}, on which this list does not run."
        raise problem("conflict", f"{message} Add that GPU, or rename the group.", *location)
