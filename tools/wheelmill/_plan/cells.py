"""Which variant is compiled, and which makes the sdist, on behalf of another."""

from dataclasses import replace

from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import CudaVariant, Variant
from wheelmill._targets.label import ALL


def compiled_for(variant: Variant, plan: Plan) -> Variant:
    """What is compiled to make the variant: itself, or a wider one to slice it from.

    It does not depend on which wheels are chosen, so neither do a group's bytes.
    """
    if not isinstance(variant, CudaVariant) or not variant.package.declared.slice:
        return variant
    cell = (other for other in plan.variants if other.cell == variant.cell)
    every = tuple(sorted({target for other in cell for target in other.targets}))
    if every == variant.targets:
        return variant
    return replace(variant, group=ALL, targets=every, kind="cuda")


def sdist_maker(variant: Variant, plan: Plan) -> Variant:
    """The variant whose settings make the sdist that this one's build is compared with.

    A setup.py may list its CUDA sources only when it finds a toolkit, or only for some GPUs. So it
    is always a CUDA variant, and the widest. Those of one CUDA version and torch share it.
    """
    like = variant if isinstance(variant, CudaVariant) else leading_variant(variant, plan)
    if not isinstance(like, CudaVariant):
        return like
    alike = (v for v in _of_package(like, plan) if (v.cuda, v.torch) == (like.cuda, like.torch))
    return max(alike, key=lambda other: len(other.targets))


def leading_variant(variant: Variant, plan: Plan) -> Variant:
    """The package's default variant, or else its first. Its sdist is the one to publish."""
    own = _of_package(variant, plan)
    return min(own, key=lambda other: other.kind != "default") if own else variant


def _of_package(variant: Variant, plan: Plan) -> list[CudaVariant]:
    return [v for v in plan.variants if isinstance(v, CudaVariant) and v.name == variant.name]
