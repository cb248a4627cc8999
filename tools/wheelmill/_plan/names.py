"""What a matrix's `label` and `name` must do: be valid, be true, and tell its wheels apart."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import Version

from wheelmill._base.errors import InputError
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._project.matrix import Matrix
from wheelmill._targets.cuda import cuda_text
from wheelmill._targets.label import AUTO, cuda_in_name
from wheelmill._targets.templates import TORCH_PLACEHOLDERS, has_placeholder

# What two wheels may differ in, and the placeholder that shows it.
_DIFFERENCES: dict[str, tuple[Callable[[CompiledVariant], str | None], str]] = {
    "CUDA": (lambda variant: cuda_text(variant.cuda), "{cuda.label}"),
    "torch": (lambda variant: variant.pinned_torch, "{torch.series}"),
}


def check_templates(matrix: Matrix, index: int, cell: CompiledVariant) -> None:
    for key, template in (("label", cell.label_template), ("name", cell.name_template)):
        if template and (reason := _why_unfit(key, template, cell)):
            location = ("label",) if template == matrix.spec.label else ("packages", index, key)
            raise matrix.document.error("bad-value", location, f'The {key} "{template}" {reason}')


def _why_unfit(key: str, template: str, cell: CompiledVariant) -> str | None:
    if not cell.torch and has_placeholder(template, TORCH_PLACEHOLDERS):
        return f"names a torch, and {cell.name} is built with none. Give that package its own."
    try:
        text = cell.spelled_label.text if key == "label" else cell.distribution
        canonicalize_name(text or "empty", validate=True)
    except (InputError, InvalidName):
        return "may hold only letters and digits, with single dots or hyphens between them."
    named = cuda_in_name(text)
    # The project's own name may say anything.
    is_own = key == "name" and named == cuda_in_name(cell.name)
    if named and not is_own and not (cell.cuda and named.agrees_with(cell.cuda)):
        return f"says CUDA {named} of the wheel for {cuda_text(cell.cuda)}. Use {{cuda.label}}."
    if key == "name":
        return None
    label, torch = cell.spelled_label, cell.pinned_torch
    if label.torch and torch and label.torch.release != Version(torch).release[:2]:
        return f"says torch {label.torch} of the wheel for {torch}. Use {{torch.series}}."
    if text.split(".")[0] == AUTO:
        return f"starts with '{AUTO}', which is kept for the index of that name. Change it."
    return None


def joined_patches(variants: Iterable[CompiledVariant]) -> list[CompiledVariant]:
    """Patch releases of torch that would get one file get one wheel, built with the oldest."""
    alike: dict[object, list[CompiledVariant]] = {}
    for place, variant in enumerate(variants):
        torch = Version(variant.pinned_torch or "0.dev0")
        key = (variant.wheel, variant.cuda, torch.release[:2])
        alike.setdefault(place if torch.is_devrelease else key, []).append(variant)
    joined = []
    for group in alike.values():
        oldest, *later = sorted(group, key=lambda variant: Version(variant.torch or "0"))
        if len({variant.torch for variant in group}) < len(group):
            joined += group  # listed twice, which `check_names_differ` reports
        else:
            joined.append(replace(oldest, later_torches=tuple(str(each.torch) for each in later)))
    return joined


def check_names_differ(matrix: Matrix, variants: Sequence[Variant]) -> None:
    seen: dict[str, Variant] = {}
    for variant in variants:
        if (other := seen.setdefault(variant.wheel, variant)) is variant:
            continue
        message = f"Two wheels would be named {variant.wheel}"
        if isinstance(variant, CompiledVariant) and isinstance(other, CompiledVariant):
            for axis, (value_of, placeholder) in _DIFFERENCES.items():
                if variant.label_template and value_of(variant) != value_of(other):
                    message += (
                        f": those for {axis} {value_of(other)} and {value_of(variant)}. "
                        f"Add {placeholder} to the label."
                    )
                    location = ("label",) if matrix.spec.label else ("packages",)
                    raise matrix.document.error("duplicate", location, message)
        message += ". List each package, Python and torch once."
        raise matrix.document.error("duplicate", ("packages",), message)
