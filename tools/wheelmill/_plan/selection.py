"""Choose among a plan's variants, by the flags that `build` and `test` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wheelmill._base.errors import InputError, suggest
from wheelmill._plan.variant import PURE, Variant
from wheelmill._targets.platform import find_platform, host_platform


@dataclass(frozen=True)
class Selection:
    """An empty list leaves that axis open. With no platform, it is this machine's."""

    packages: Sequence[str] = ()
    cuda: Sequence[str] = ()
    groups: Sequence[str] = ()
    platforms: Sequence[str] = ()
    kinds: Sequence[str] = ("cuda",)
    torches: Sequence[str] = ()

    def apply(self, variants: Sequence[Variant]) -> list[Variant]:
        kinds = [*self.kinds, PURE] if PURE in self.groups else self.kinds
        chosen = [variant for variant in variants if variant.kind in kinds]
        chosen = _narrow(chosen, "package", self.packages, lambda variant: variant.package.name)
        chosen = _narrow(chosen, "CUDA version", self.cuda, lambda variant: variant.cuda)
        chosen = _narrow(chosen, "variant", self.groups, lambda variant: variant.group)
        chosen = _narrow(chosen, "pinned torch", self.torches, lambda variant: variant.pinned_torch)
        if "all" in self.platforms:
            return chosen
        names = [found.name if (found := find_platform(name)) else name for name in self.platforms]
        if names:
            return _narrow(
                chosen, "platform", names, lambda v: v.platform.name if v.platform else None
            )
        here = [variant for variant in chosen if variant.platform in (None, host_platform())]
        if chosen and not here:
            others = sorted({variant.platform.name for variant in chosen if variant.platform})
            raise InputError(
                "The matrix has no such wheel for this machine. "
                f"Add its platform to the matrix, or name one with --platform: {', '.join(others)}."
            )
        return here


def _narrow(
    variants: list[Variant], axis: str, wanted: Sequence[str], of: Callable[[Variant], str | None]
) -> list[Variant]:
    offered = list(dict.fromkeys(filter(None, map(of, variants))))
    for value in wanted:
        if value not in offered:
            hint = suggest(value, offered) if offered else "See `wheelmill plan`."
            raise InputError(f"The plan has no {axis} '{value}' among the chosen wheels. {hint}")
    # The pure wheel has no CUDA version or platform to be told apart by.
    return [variant for variant in variants if not wanted or of(variant) in (*wanted, None)]
