"""What a matrix's `label` and `name` must do: be valid, be true, and tell its wheels apart."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import Version

from wheelmill._base.errors import InputError
from wheelmill._plan.variant import CompiledVariant, Variant
from wheelmill._project.matrix import Matrix
from wheelmill._targets.cuda import cuda_text
from wheelmill._targets.label import AUTO, NO_LABEL, PURE, Label, cuda_in_name
from wheelmill._targets.templates import TORCH_PLACEHOLDERS, has_placeholder

# As in pt24, torch2.4 and torch240.
_TORCH = re.compile(r"(?:(?<![a-z])pt|torch)([12])[.-]?([0-9]{1,3})(?![0-9])")
# What two wheels may differ in, and the placeholder that shows it.
_DIFFERENCES: dict[str, tuple[Callable[[CompiledVariant], str | None], str]] = {
    "CUDA": (lambda variant: cuda_text(variant.cuda), "{cuda.label}"),
    "torch": (lambda variant: variant.pinned_torch, "{torch.series}"),
}


def check_templates(matrix: Matrix, index: int, cell: CompiledVariant) -> None:
    for key, template in (("label", cell.label_template), ("name", cell.name_template)):
        if template and (reason := _why_unfit(key, template, cell)):
            raise _refusal(matrix, index, key, template, reason)


def check_gpus_named(matrix: Matrix, index: int, variants: Iterable[CompiledVariant]) -> None:
    for variant in variants:
        lacking = variant.spelled_label.gpus_left_out_of(variant.targets)
        if lacking and variant.label_template:
            reason = f"promises GPU {lacking[0]}, on which {variant.wheel} does not run. Change it."
            raise _refusal(matrix, index, "label", variant.label_template, reason)


def _refusal(matrix: Matrix, index: int, key: str, template: str, reason: str) -> InputError:
    location = ("label",) if template == matrix.spec.label else ("packages", index, key)
    return matrix.document.error("bad-value", location, f'The {key} "{template}" {reason}')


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
    added = text.replace(cell.name, "") if key == "name" else text
    if cell.cuda and Label(added).is_for_cpu:
        return f"says CPU of the wheel for CUDA {cell.cuda}. Use {{cuda.label}}."
    if (said := _TORCH.search(added)) and cell.pinned_torch:
        torch = Version(cell.pinned_torch)
        series = f"{torch.major}{torch.minor}"
        if said[1] + said[2] not in (series, f"{series}{torch.micro}"):
            named_torch = said[0].lstrip("ptorch").replace("-", ".")
            return f"says torch {named_torch} of the wheel for {torch}. Use {{torch.series}}."
    if key == "label" and ((kept := text.split(".")[0]) == AUTO or text in (PURE, "default")):
        return f"starts with '{kept}', which is kept for the index of that name. Change it."
    if key == "label" and text in ("false", "no", "off"):
        return f"would stand in each version. For no label, write {NO_LABEL}."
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
                is_own = variant.label_template or other.label_template
                if is_own and value_of(variant) != value_of(other):
                    message += (
                        f": those for {axis} {value_of(other)} and {value_of(variant)}. "
                        f"Add {placeholder} to the label."
                    )
                    location = ("label",) if matrix.spec.label else ("packages",)
                    raise matrix.document.error("duplicate", location, message)
        message += ". List each package, Python and torch once."
        raise matrix.document.error("duplicate", ("packages",), message)
