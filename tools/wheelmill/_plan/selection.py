"""Choose among planned variants or built wheels, by the flags that `build` and `test` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

from packaging.utils import canonicalize_name

from wheelmill._base.calls import Reporter, Words, as_words
from wheelmill._base.errors import InputError, suggest
from wheelmill._plan.plan import Plan, leading_variant
from wheelmill._plan.variant import CompiledVariant, Variant, lacks_toolkit_on
from wheelmill._targets.cuda import CPU, cuda_text, parse_cuda_or_cpu
from wheelmill._targets.label import ALL, PURE, Label
from wheelmill._targets.platform import Platform, parse_platform
from wheelmill._targets.versions import parse_python, parse_torch
from wheelmill._wheel.evidence import DistFile

Scope = Literal["labelled", "pypi", "all"]
_KINDS = {
    "labelled": ("cuda", CPU),
    "pypi": ("default", PURE),
    "all": ("cuda", CPU, "default", PURE),
}


@dataclass(frozen=True)
class Selection:
    """Each list is as it was typed. An empty one leaves that axis open."""

    packages: Sequence[str] = ()
    cudas: Sequence[str] = ()
    groups: Sequence[str] = ()
    platforms: Sequence[str] = ()  # `all` among them leaves it open too
    torches: Sequence[str] = ()
    scope: Scope = "labelled"
    pythons: Sequence[str] = ()

    @classmethod
    def of(cls, *axes: Words, scope: Scope = "labelled", pythons: Words = ()) -> Self:
        packages, cudas, groups, platforms, torches = (tuple(as_words(axis)) for axis in axes)
        return cls(packages, cudas, groups, platforms, torches, scope, tuple(as_words(pythons)))

    def variants(self, plan: Plan, host: Platform, reporter: Reporter) -> list[Variant]:
        """With no platform named, the host's own; or in the scope `all`, what it can build."""
        kinds = (*_KINDS[self.scope], PURE) if PURE in self.groups else _KINDS[self.scope]
        has_pure = any(variant.kind == PURE for variant in plan.variants)
        if self.scope == "pypi" and list(self.groups) == [PURE] and not has_pure:
            reporter.note("No package has a pure wheel, so only sdists are made.")
            return []
        # A pure package's one wheel is in every scope, and so is one of `label: none`.
        chosen = [
            variant
            for variant in plan.variants
            if variant.kind in kinds
            or variant.package.declared.pure
            or not variant.spelled_label.text
        ]
        chosen = self._of_packages(chosen)
        chosen = _narrow(chosen, "CUDA version", self._cudas(), lambda v: _cuda_of(v.label))
        chosen = _narrow(chosen, "variant", self.groups, lambda v: v.label.group)
        chosen = _of_torches(chosen, list(map(parse_torch, self.torches)))
        chosen = _of_pythons(chosen, list(map(parse_python, self.pythons)))
        if self.platforms:
            return _narrow(chosen, "platform", self._platforms(), _platform_of)
        return _buildable(chosen, host, reporter) if self.scope == "all" else _own(chosen, host)

    def sdists(self, plan: Plan, host: Platform, reporter: Reporter) -> list[Variant]:
        """The first variant of each package whose sdist is wanted."""
        chosen = self._of_packages(list(plan.variants)) if self.scope != "labelled" else []
        chosen = [variant for variant in chosen if variant.sdist in plan.sdists]
        firsts = []
        for variant in {variant.name: variant for variant in reversed(chosen)}.values():
            if self.scope == "all" and lacks_toolkit_on(host, leading_variant(variant, plan)):
                reporter.note(f"Skipped {variant.sdist}: it is made with a toolkit for Linux.")
            else:
                firsts.append(variant)
        return firsts

    def wheels(self, wheels: Sequence[DistFile]) -> list[DistFile]:
        labels = ", ".join(dict.fromkeys(str(wheel.record.label) for wheel in wheels))
        cudas, platforms = self._cudas(), self._platforms()
        chosen = [
            wheel
            for wheel in wheels
            if (not cudas or _cuda_of(wheel.record.label) in cudas)
            and (not self.groups or wheel.record.label.group in self.groups)
            and (not platforms or wheel.platform in platforms)
        ]
        if not chosen:
            message = f"No wheel matches --cuda, --variant and --platform. Found: {labels}."
            raise InputError("no-wheels", message)
        return chosen

    def _of_packages(self, variants: list[Variant]) -> list[Variant]:
        names = list(map(canonicalize_name, self.packages))
        return _narrow(variants, "package", names, lambda variant: variant.name)

    def _cudas(self) -> list[str]:
        return [cuda_text(parse_cuda_or_cpu(text)) for text in self.cudas]

    def _platforms(self) -> list[Platform]:
        return [] if ALL in self.platforms else list(map(parse_platform, self.platforms))


def _narrow(
    variants: list[Variant], axis: str, wanted: Sequence[object], of: Callable[[Variant], object]
) -> list[Variant]:
    offered = list(dict.fromkeys(filter(None, map(of, variants))))
    for value in wanted:
        if value not in offered:
            hint = suggest(str(value), map(str, offered)) if offered else "See `wheelmill plan`."
            message = f"The plan has no {axis} '{value}' among the chosen wheels. {hint}"
            raise InputError("unknown-name", message)
    # The pure wheel has no CUDA version or platform to be told apart by.
    return [variant for variant in variants if not wanted or of(variant) in (*wanted, None)]


def _of_torches(variants: list[Variant], wanted: Sequence[str]) -> list[Variant]:
    """Those that are built with these, or where a CI job has none, those that serve them.

    So a job gets only its own wheels, and needs one torch.
    """
    built = {(v.label.cuda, v.platform, v.pinned_torch) for v in variants}

    def chosen_by(variant: Variant, torch: str) -> str | None:
        has_job = (variant.label.cuda, variant.platform, torch) in built
        return torch if torch in variant.pinned_torches and not has_job else variant.pinned_torch

    wheels = {
        variant.wheel
        for torch in wanted
        for variant in _narrow(variants, "pinned torch", [torch], partial(chosen_by, torch=torch))
    }
    return [variant for variant in variants if not wanted or variant.wheel in wheels]


def _of_pythons(variants: list[Variant], wanted: Sequence[str]) -> list[Variant]:
    """A wheel that serves every Python is chosen by any."""
    is_open = not any(variant.own_python for variant in variants)
    return variants if is_open else _narrow(variants, "Python", wanted, lambda v: v.own_python)


def _cuda_of(label: Label) -> str | None:
    return cuda_text(label.cuda) if label.cuda or label.is_for_cpu else None


def _platform_of(variant: Variant) -> Platform | None:
    return variant.platform if isinstance(variant, CompiledVariant) else None


def _own(variants: list[Variant], host: Platform) -> list[Variant]:
    own = [variant for variant in variants if host.runs_wheels_for(variant.platform)]
    compiled = [variant for variant in variants if not variant.package.declared.pure]
    if compiled and all(variant.package.declared.pure for variant in own):
        others = ", ".join(sorted({str(variant.platform) for variant in compiled}))
        raise InputError(
            "wrong-machine",
            "The matrix has no such wheel for this machine. "
            f"Add its platform to the matrix, or name one with --platform: {others}.",
        )
    return own


def _buildable(variants: list[Variant], host: Platform, reporter: Reporter) -> list[Variant]:
    buildable = []
    for variant in variants:
        if reason := variant.why_not_buildable_on(host):
            reporter.note(f"Skipped {variant.wheel}: {reason}.")
        else:
            buildable.append(variant)
    return buildable
