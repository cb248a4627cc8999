"""Expand a matrix into every wheel that it implies, refusing what could not be built."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._base.errors import InputError, suggest
from wheelmill._base.git import read_commit
from wheelmill._plan.variant import CUSTOM, PURE, Variant
from wheelmill._project.fields import ALL
from wheelmill._project.matrix import Matrix
from wheelmill._project.package import Package, load_package
from wheelmill._project.schema import Exclusion, Spec
from wheelmill._targets.gpus import Target, why_toolkit_cannot_target

# Builds the wheels that serve every Python.
_DEFAULT_PYTHON = "3.12"

# Asks the build backend for a name and version. It gets a variant that says how to run it.
Identify = Callable[[Variant], Package]


@dataclass(frozen=True)
class Plan:
    matrix: Matrix
    variants: tuple[Variant, ...]

    @property
    def packages(self) -> tuple[Package, ...]:
        return tuple({variant.package.name: variant.package for variant in self.variants}.values())

    @property
    def sdists(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(variant.sdist for variant in self.variants))


def make_plan(
    matrix: Matrix,
    *,
    nightly: bool = False,
    targets: tuple[Target, ...] | None = None,
    identify: Identify | None = None,
) -> Plan:
    """`targets` replaces the matrix's groups with one unpublishable wheel per cell."""
    variants: list[Variant] = []
    names = []
    for index in range(len(matrix.spec.packages)):
        base = _base_variant(matrix, index, identify)
        names.append(base.package.name)
        if nightly:
            base = _as_nightly(base)
        labelled = [
            variant
            for cell in _cells(matrix, index, base)
            for variant in (
                _overridden(matrix, cell, targets) if targets else _groups(matrix, cell)
            )
        ]
        variants += labelled
        if not targets:
            variants += _defaults(matrix, labelled)
        if base.package.pure_env is not None:
            variants.append(base)
    _check_whole(matrix, variants, names)
    return Plan(matrix, tuple(variants))


def _base_variant(matrix: Matrix, index: int, identify: Identify | None) -> Variant:
    """The package's pure wheel, from which its other variants are derived."""
    spec, entry = matrix.spec, matrix.spec.packages[index]
    try:
        package = load_package((matrix.root / entry.path).resolve(), entry)
    except InputError as error:
        raise matrix.document.error(("packages", index), str(error)) from None
    torch = None
    if package.torch_abi != "none":
        torch = entry.torch[0] if entry.torch else spec.torch.build
        if not torch:
            message = "This package builds against torch. Say which: `torch: {build: 2.10.0}`."
            raise matrix.document.error(("packages", index), message)
    if package.stable_abi:
        _check_torch_range(matrix, package)
    python = entry.python[0] if entry.python else _DEFAULT_PYTHON
    base = Variant(
        package, "pure", package.version, None, PURE, (), None, spec.glibc, python, torch
    )
    if package.name and package.version:
        return base
    if not identify:
        message = "Only its build backend knows this package's version. Put it in pyproject.toml."
        raise matrix.document.error(("packages", index), message)
    targets = next(iter(spec.groups.values()))
    package = identify(replace(base, cuda=spec.cuda[0], targets=targets))
    return replace(base, package=package, version=package.version)


def _check_torch_range(matrix: Matrix, package: Package) -> None:
    supported = matrix.spec.torch.supported
    try:
        requirements = [Requirement(text) for text in package.dependencies]
    except InvalidRequirement as error:
        raise InputError(f"{package.folder / 'pyproject.toml'}: {error}") from None
    for requirement in requirements:
        if requirement.name == "torch" and supported and requirement.specifier != supported:
            raise matrix.document.error(
                ("torch", "supported"),
                f"The matrix supports torch '{supported}', but {package.name} requires "
                f"'{requirement}'. Make the two the same.",
            )


def _as_nightly(base: Variant) -> Variant:
    commit = read_commit(base.package.folder)
    if not commit:
        raise InputError(
            f"--nightly names a commit, and {base.package.folder} has none. Commit it."
        )
    # The commit's time, not the clock's, so that every machine plans the same names.
    stamp = datetime.fromtimestamp(commit.timestamp, UTC).strftime("%Y%m%d%H%M%S")
    version = Version(f"{base.version.split('.dev')[0]}.dev{stamp}")
    return replace(base, version=str(version), nightly_commit=commit.sha)


def _cells(matrix: Matrix, index: int, base: Variant) -> Iterator[Variant]:
    spec, entry, package = matrix.spec, matrix.spec.packages[index], base.package
    pythons, torches = (base.python,), (base.torch,)
    python_axis = entry.python or tuple(dict.fromkeys(pair.python for pair in spec.tests))
    for cuda, (platform, versions), python, torch in itertools.product(
        spec.cuda,
        spec.platforms.items(),
        pythons if package.python_tag else python_axis or pythons,
        entry.torch or torches if package.torch_abi == "unstable" else torches,
    ):
        if not versions or cuda in versions:
            yield replace(
                base, kind="cuda", cuda=cuda, platform=platform, python=python, torch=torch
            )


def _groups(matrix: Matrix, cell: Variant) -> list[Variant]:
    spec = matrix.spec
    variants = []
    for group, targets in spec.groups.items():
        budget = spec.size.all if group == ALL else spec.size.group
        variant = replace(cell, group=group, targets=targets, size_budget=budget)
        if _is_excluded(spec, variant):
            continue
        if reason := _why_unbuildable(variant):
            if group == ALL:
                message = f"CUDA {cell.cuda} cannot build this list: {reason}. Change the list."
            else:
                message = (
                    f"CUDA {cell.cuda} cannot build the group {group}: {reason}. Change the group, "
                    f"or add under 'exclude': - {{cuda: {cell.cuda}, gpus: {group}}}"
                )
            raise matrix.document.error(("gpus", group), message)
        variants.append(variant)
    if variants and ALL not in spec.groups:
        targets = _with_ptx_for_later(
            {target for variant in variants for target in variant.targets}
        )
        whole = replace(cell, group=ALL, targets=targets, size_budget=spec.size.all)
        if not _is_excluded(spec, whole):
            variants.append(whole)
    return variants


def _with_ptx_for_later(targets: set[Target]) -> tuple[Target, ...]:
    return tuple(sorted({*targets, Target(max(targets).arch.plain, "ptx")}))


def _overridden(matrix: Matrix, cell: Variant, targets: tuple[Target, ...]) -> list[Variant]:
    """A toolkit that cannot build the list is refused later, and only if it is asked for."""
    variant = replace(cell, group=CUSTOM, targets=targets)
    return [] if _is_excluded(matrix.spec, variant) else [variant]


def _why_unbuildable(variant: Variant) -> str:
    assert variant.cuda
    reasons = (why_toolkit_cannot_target(variant.cuda, target.arch) for target in variant.targets)
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def check_buildable(variant: Variant) -> None:
    if variant.cuda and (reason := _why_unbuildable(variant)):
        raise InputError(
            f"CUDA {variant.cuda} cannot build this GPU list: {reason}. "
            "Change the list (--gpus or WHEELMILL_GPUS), or choose another CUDA version."
        )


def _is_excluded(spec: Spec, variant: Variant) -> bool:
    return any(_matches(exclusion, variant) for exclusion in spec.exclude)


def _matches(exclusion: Exclusion, variant: Variant) -> bool:
    pairs = (
        (tuple(map(canonicalize_name, exclusion.package)), variant.package.name),
        (exclusion.cuda, variant.cuda),
        (exclusion.groups, variant.group),
        (exclusion.platform, variant.platform),
        (exclusion.python, variant.python),
        (exclusion.torch, variant.torch),
    )
    return all(not listed or value in listed for listed, value in pairs)


def _defaults(matrix: Matrix, labelled: list[Variant]) -> list[Variant]:
    default = matrix.spec.default
    if not default or not labelled:
        return []
    twins = [v for v in labelled if (v.cuda, v.group) == (default.cuda, default.group)]
    if not twins:
        message = "The default variant is excluded, so PyPI would get no CUDA wheel. Pick another."
        raise matrix.document.error(("default",), message)
    # One file name can serve one torch only: the newest.
    newest = max(twins, key=lambda twin: Version(twin.torch or "0")).torch
    return [replace(twin, kind="default") for twin in twins if twin.torch == newest]


def _check_whole(matrix: Matrix, variants: list[Variant], names: list[str]) -> None:
    for index, exclusion in enumerate(matrix.spec.exclude):
        for name in exclusion.package:
            if canonicalize_name(name) not in names:
                message = f"There is no package '{name}'. {suggest(name, names)}"
                raise matrix.document.error(("exclude", index, "package"), message)
    if not variants:
        raise matrix.document.error(("exclude",), "Every wheel is excluded. Remove an exclusion.")
    wheel, count = Counter(variant.wheel for variant in variants).most_common(1)[0]
    if count > 1:
        message = f"Two wheels would be named {wheel}. List each package, Python and torch once."
        raise matrix.document.error(("packages",), message)
