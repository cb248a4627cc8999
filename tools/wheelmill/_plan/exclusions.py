"""Which wheels the matrix leaves out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from wheelmill._base.errors import listing, suggest
from wheelmill._plan.variant import CudaVariant
from wheelmill._project.matrix import Matrix
from wheelmill._project.schema import Exclusion, Spec
from wheelmill._targets.label import ALL


def is_excluded(spec: Spec, variant: CudaVariant) -> bool:
    return any(_matches(exclusion, variant) for exclusion in spec.exclude)


def _matches(exclusion: Exclusion, variant: CudaVariant) -> bool:
    pairs = (
        (tuple(map(canonicalize_name, exclusion.package)), variant.name),
        (exclusion.cuda, variant.cuda),
        (exclusion.groups, variant.group),
        (exclusion.platform, variant.platform),
        (exclusion.python, variant.own_python),
        (exclusion.torch, variant.pinned_torch),
    )
    return all(not listed or value in listed for listed, value in pairs)


def check_exclusions(matrix: Matrix, cells: Sequence[CudaVariant]) -> Iterator[str]:
    """Refuse those that cannot mean what they say, and name those that leave nothing out."""
    names = list(dict.fromkeys(cell.name for cell in cells))
    for index, exclusion in enumerate(matrix.spec.exclude):
        for name in exclusion.package:
            if canonicalize_name(name) not in names:
                message = f"There is no package '{name}'. {suggest(name, names)}"
                raise matrix.document.error(("exclude", index, "package"), message)
        meant = list(map(canonicalize_name, exclusion.package)) or names
        for key, has_axis in (
            ("python", any(cell.own_python for cell in cells if cell.name in meant)),
            ("torch", any(cell.pinned_torch for cell in cells if cell.name in meant)),
        ):
            if getattr(exclusion, key) and not has_axis:
                message = (
                    f"No wheel of {listing(meant)} is for one {key} version alone, so none can be "
                    "excluded by it. Remove this exclusion, or this key."
                )
                raise matrix.document.error(("exclude", index, key), message)
        group = next(iter(exclusion.groups), ALL)
        if not any(_matches(exclusion, replace(cell, group=group)) for cell in cells):
            where = matrix.document.where(("exclude", index))
            yield f"{where}: This exclusion matches no wheel. Correct it, or remove it."
