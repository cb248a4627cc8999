"""With which Pythons and torches a wheel is tested, whether it is planned or built already."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from packaging.tags import Tag, parse_tag

from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._project.schema import Spec
from wheelmill._targets import versions
from wheelmill._targets.platform import Platform
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.requirements import Requirements


@dataclass(frozen=True)
class Pair:
    python: str
    torch: str | None = None

    def __str__(self) -> str:
        return f"Python {self.python}" + (f", torch {self.torch}" if self.torch else "")


def pairs_for_variant(spec: Spec, variant: Variant, host: Platform) -> list[Pair]:
    package, tags = variant.package, parse_tag(variant.tag)
    pythons = versions.allowed_pythons(tags, package.requires_python)
    requirements = replace(package.requirements, platform=variant.platform, pythons=pythons)
    built_with = variant.torch if isinstance(variant, CompiledVariant) else None
    return _pairs(spec, tags, requirements, built_with, variant.pinned_torches, host)


def pairs_for_wheel(spec: Spec | None, wheel: DistFile, host: Platform) -> list[Pair]:
    distribution, built_with = wheel.distribution, wheel.record.toolchain.get("torch")
    tags, requirements = distribution.tags, distribution.requirements
    return _pairs(spec, tags, requirements, built_with, wheel.record.pinned_torches, host)


def _pairs(
    spec: Spec | None,
    tags: frozenset[Tag],
    requirements: Requirements,
    built_with: str | None,
    pinned: Sequence[str],
    host: Platform,
) -> list[Pair]:
    """The matrix's pairs, narrowed to what the wheel's tag and torch pin allow."""
    listed = [Pair(entry.python, entry.torch) for entry in spec.tests] if spec else []
    pairs = [pair for pair in listed if versions.takes(pair.python, tags)]
    if not pairs:
        preferred = versions.OLDEST_PYTHON if listed else versions.RUNNING_PYTHON
        python = versions.choose_python(requirements.pythons, preferred) or preferred
        needs_no_gil = not versions.takes(python, tags) and versions.takes(f"{python}t", tags)
        pairs = [Pair(f"{python}t" if needs_no_gil else python)]

    if pinned:
        pairs = [Pair(pair.python, torch) for pair in pairs for torch in pinned]
    elif built_with or requirements.needs_torch:
        pins = {allowed.pin for allowed in requirements.torch}
        pin = pins.pop() if len(pins) == 1 else None
        usual = built_with or (spec.torch.build if spec else None)
        pairs = [Pair(pair.python, pin or pair.torch or usual) for pair in pairs]
    else:
        pairs = [Pair(pair.python) for pair in pairs]
    if not host.runs_wheels_for(requirements.platform):
        return pairs[: len(pinned) or 1]  # emulation is slow, so it gets the first Python alone
    return list(dict.fromkeys(pairs))
