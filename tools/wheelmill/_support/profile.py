"""What a wheel needs of a machine, in a form that an index can keep without the wheel."""

from typing import Annotated, Self

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from wheelmill._base.errors import InputError
from wheelmill._support.gpu_support import GpuSupport, support_for
from wheelmill._support.needs import needs_of
from wheelmill._targets.gpus import Arch, Target, format_targets, parse_targets
from wheelmill._targets.rules import KNOWN_ARCHES, best_code, dotted
from wheelmill._wheel.facts import Facts

# Stands for every GPU that only PTX can reach.
FUTURE_GPU = Arch(99, 0)
_NO_SUPPORT = GpuSupport("none")


def _checked_range(text: str) -> str:
    return str(SpecifierSet(text))


def _checked_code(text: str) -> str:
    try:
        return text and format_targets(parse_targets(text))
    except InputError as error:
        raise ValueError(str(error)) from None


Range = Annotated[str, AfterValidator(_checked_range)]
Dotted = Annotated[str, Field(pattern=r"^[0-9]{1,4}(\.[0-9]{1,4})*$")]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Profile(Stored):
    code: Annotated[str, AfterValidator(_checked_code)] = ""  # the cubins and PTX that it holds
    gpus: dict[Dotted, GpuSupport] = Field(default_factory=dict)
    cuda: Dotted | None = None
    linked_cuda: tuple[int, ...] = ()  # majors of the CUDA libraries that it does not bring
    glibc: Dotted | None = None  # by its symbols, whatever its tag says
    python: Range | None = None
    torch: Range | None = None  # None: it needs no torch

    @classmethod
    def of(cls, facts: Facts) -> Self:
        needs = needs_of(facts)
        code = {image.target for library in facts.libraries for image in library.images}
        arches = sorted({*KNOWN_ARCHES, *(target.arch.plain for target in code), FUTURE_GPU})
        cuda = facts.label.cuda or max(needs.toolkits, default=None)
        torch = needs.requires_torch
        if needs.stable_torch_since and needs.torch_abi == "stable":
            since = dotted(needs.stable_torch_since)
            if torch is None or not _starts_from(torch, needs.stable_torch_since):
                torch = SpecifierSet(f">={since}") & (torch or "")
        requirements = facts.distribution.requirements if facts.distribution else ()
        brings_cuda = any(r.name.lower().startswith(("nvidia", "cuda")) for r in requirements)
        return cls(
            code=format_targets(code),
            gpus={str(arch): support_for(facts, arch) for arch in arches} if code else {},
            cuda=dotted(cuda) if cuda else None,
            linked_cuda=() if brings_cuda else needs.linked_cuda,
            glibc=dotted(needs.glibc) if needs.glibc else None,
            python=str(needs.requires_python) if needs.requires_python else None,
            torch=None if torch is None else str(torch),
        )

    @property
    def targets(self) -> tuple[Target, ...]:
        return parse_targets(self.code) if self.code else ()

    @property
    def reach(self) -> int:
        """How many kinds of GPU it runs on with machine code, and whether on later ones too."""
        native = sum(support.level == "native" for support in self.gpus.values())
        return 2 * native + self.runs_on(FUTURE_GPU)

    @property
    def oldest_driver(self) -> int | None:
        return min(filter(None, (support.driver for support in self.gpus.values())), default=None)

    def support(self, gpu: Arch) -> GpuSupport:
        if known := self.gpus.get(str(gpu.plain)):
            return known
        # A GPU that was unknown when the wheel was read fares as the code that it would load.
        code = best_code(self.targets, gpu)
        if code is None:
            return _NO_SUPPORT
        stand_in = code.arch.plain if code.kind == "cubin" else FUTURE_GPU
        return self.gpus.get(str(stand_in), _NO_SUPPORT)

    def runs_on(self, gpu: Arch) -> bool:
        return self.support(gpu).level in ("native", "ptx")


def _starts_from(declared: SpecifierSet, since: tuple[int, int]) -> bool:
    major, minor = since
    return not any(f"{major}.{earlier}.0" in declared for earlier in range(minor))
