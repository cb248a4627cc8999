"""The small part of a plan that a pull request builds: one cell that has each package."""

from collections.abc import Callable, Sequence

from wheelmill._base.errors import listing
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._targets.cuda import cuda_text
from wheelmill._targets.platform import LINUX_X86_64

_AXES: dict[str, Callable[[CompiledVariant], object]] = {
    "CUDA ": lambda variant: cuda_text(variant.cuda),
    "": lambda variant: variant.platform,
    "torch ": lambda variant: variant.pinned_torch,
    "Python ": lambda variant: variant.own_python,
}


def sample_of(variants: Sequence[Variant]) -> list[Variant]:
    """With every GPU group, since one compile serves them all."""
    compiled = [variant for variant in variants if isinstance(variant, CompiledVariant)]
    leaders: list[CompiledVariant] = []
    chosen: list[CompiledVariant] = []
    for variant in sorted(compiled, key=_rank):
        if all(each.name != variant.name for each in chosen):
            leaders.append(variant)
            chosen = [each for each in compiled if _is_built_with(each, leaders)]
    wheels = {variant.wheel for variant in chosen}
    return [v for v in variants if v.wheel in wheels or not isinstance(v, CompiledVariant)]


def _rank(variant: CompiledVariant) -> tuple[bool, ...]:
    """Kernels on the usual runner, as PyPI gets them. Otherwise the matrix's order decides."""
    platform = variant.platform
    is_default = variant.kind == "default"
    return not platform.is_linux, not variant.cuda, platform != LINUX_X86_64, not is_default


def _is_built_with(variant: CompiledVariant, leaders: Sequence[CompiledVariant]) -> bool:
    """A job's flags choose every pairing of the values that they name."""
    here = [v for v in leaders if (v.cuda, v.platform) == (variant.cuda, variant.platform)]
    return all(axis(variant) in (*map(axis, here), None) for axis in _AXES.values())


def left_out(variants: Sequence[Variant], sample: Sequence[Variant]) -> list[str]:
    """A note, unless nothing is."""
    if len(sample) == len(variants):
        return []
    lacking = []
    for title, axis in _AXES.items():
        every, built = (
            dict.fromkeys(axis(v) for v in some if isinstance(v, CompiledVariant) and axis(v))
            for some in (variants, sample)
        )
        if values := [value for value in every if value not in built]:
            lacking.append(title + listing(values, len(values)))
    return [
        f"A pull request builds {len(sample)} of the {len(variants)} wheels, and leaves out "
        f"{'; '.join(lacking) or 'the other combinations'}. To build all, give it the label "
        "all-wheels and push, or set `ci: {pull-requests: all}` in the matrix."
    ]
