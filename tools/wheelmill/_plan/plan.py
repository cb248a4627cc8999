"""Expand a matrix into every wheel that it implies, refusing what could not be built."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._advice.diagnosis import is_on_pypi
from wheelmill._base.errors import InputError, listing, suggest
from wheelmill._base.git import UNSHALLOW
from wheelmill._plan.names import (
    check_gpus_named,
    check_names_differ,
    check_templates,
    joined_patches,
)
from wheelmill._plan.variant import (
    CompiledSetup,
    CompiledVariant,
    PureVariant,
    Setup,
    Variant,
    lacks_toolkit_on,
)
from wheelmill._project.macos import read_mac_settings
from wheelmill._project.matrix import Matrix
from wheelmill._project.package import Identity, Package, load_package
from wheelmill._project.release_section import ReleaseSection
from wheelmill._project.schema import Exclusion, PackageEntry, Spec
from wheelmill._project.snapshot import Tree
from wheelmill._project.version import nightly_version, released_versions, restated
from wheelmill._targets.cuda import CPU, Cuda
from wheelmill._targets.gpus import Arch, Target
from wheelmill._targets.label import ALL, CUSTOM, NO_LABEL, WheelName
from wheelmill._targets.platform import Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS, why_toolkit_cannot_target
from wheelmill._targets.versions import is_free_threaded
from wheelmill._wheel.facts import Facts

# Builds the wheels that serve every Python.
_DEFAULT_PYTHON = "3.12"
_MOST_DRAFTS = 32
# Asks the build backend for a name and version.
Identify = Callable[[Setup], Identity]
# Fetches and patches a package's files.
Fetch = Callable[[PackageEntry], Tree]
# What the lock says that a toolkit targets, for one that is newer than the table.
LockedArches = Callable[[Cuda], frozenset[Arch] | None]


@dataclass(frozen=True)
class Plan:
    matrix: Matrix
    variants: tuple[Variant, ...]
    notes: tuple[str, ...]  # on what the matrix says to no effect, and on what is not known
    ref: str | None = None  # the tag that the own packages' sources are from, if not the checkout

    @property
    def packages(self) -> dict[str, Package]:
        return {variant.distribution: variant.package for variant in self.variants}

    @property
    def sdists(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(variant.sdist for variant in self.variants if variant.has_sdist))

    def variant_like(self, facts: Facts) -> Variant:
        """A nightly, or an earlier release, has the same variant under another version."""
        wheel = facts.distribution
        for variant in self.variants:
            if wheel and wheel.is_another_version_of(WheelName.parse(variant.wheel)):
                return variant
        raise InputError(
            "no-wheels",
            f"{self.matrix.document.path} plans no wheel like {facts.name}. "
            "`wheelmill plan` lists those it does.",
        )


def make_plan(
    matrix: Matrix,
    *,
    nightly: bool = False,
    targets: tuple[Target, ...] | None = None,
    identify: Identify | None = None,
    fetch: Fetch | None = None,
    locked_arches: LockedArches = lambda cuda: None,
    check_draft: Callable[[Plan], object] = lambda draft: None,
) -> Plan:
    """`targets` replaces the matrix's groups with one unpublishable wheel per cell.

    Asking a backend installs its tools. So first a draft, with made-up names and versions, shows
    what is wrong with the matrix, and `check_draft` may refuse it for other reasons.
    """
    packages = [_package(matrix, index, fetch) for index in range(len(matrix.spec.packages))]
    expand = partial(_expand, matrix, packages, nightly, targets, locked_arches)
    if all(package.identity for package in packages):
        return expand([package.identity for package in packages if package.identity])
    if not identify:
        first = next(index for index, package in enumerate(packages) if not package.identity)
        message = "Only its build backend knows this package's version. Put it in pyproject.toml."
        raise matrix.document.error("no-version", ("packages", first), message)
    draft = _draft(matrix, packages, expand, check_draft)
    return expand(
        [
            package.identity or identify(_to_ask(matrix, index, package, draft))
            for index, package in enumerate(packages)
        ]
    )


def _draft(
    matrix: Matrix,
    packages: Sequence[Package],
    expand: Callable[[Sequence[Identity]], Plan],
    check: Callable[[Plan], object],
) -> Plan | None:
    """It raises only what no name would mend. None: there are too many names to try."""
    excluded = {canonicalize_name(name) for each in matrix.spec.exclude for name in each.package}

    def guesses(index: int, package: Package) -> list[Identity]:
        """Its folder's name, and each that an exclusion has. The version tells which it is."""
        words = re.findall("[a-z0-9]+", (package.tree.origin or package.folder).name.lower())
        names = dict.fromkeys(("-".join(words) or "package", *sorted(excluded)))
        return [Identity(name, f"0.dev{index}") for name in names]

    choices = ([p.identity] if p.identity else guesses(i, p) for i, p in enumerate(packages))
    refusals: list[InputError] = []
    for identities in product(*choices):
        if len(refusals) == _MOST_DRAFTS:
            return None
        try:
            check(draft := expand(identities))
        except InputError as error:
            refusals.append(error)
        else:
            return draft
    # Where an exclusion names no package, the guess was wrong, and the other errors tell more.
    raise min(reversed(refusals), key=lambda error: error.code == "unknown-name")


def _to_ask(matrix: Matrix, index: int, package: Package, draft: Plan | None) -> Setup:
    """If it can be, one that a build uses too, so that nothing is installed or made twice."""
    spec, host, planned = matrix.spec, Platform.host(), draft.variants if draft else ()
    own = [v for v in planned if not v.package.identity and v.identity.version == f"0.dev{index}"]
    for variant in own:
        is_here = variant.platform == host
        if draft and is_here and isinstance(variant, CompiledVariant) and variant.cuda:
            maker = replace(variant, targets=sdist_maker(variant, draft).targets)
            if not why_toolkit_cannot_target(variant.cuda, maker.targets):
                return maker
    cuda = next(filter(None, spec.cuda), None)
    targets = next(iter(spec.groups_of(cuda).values()))
    setup = vars(_setup_for(matrix, index, package.tree, cuda))
    usual = CompiledSetup(**setup, cuda=cuda, targets=targets, glibc=spec.glibc)
    if not lacks_toolkit_on(host, usual):
        return usual
    # The CPU wheel and the pure one have the project's own switches for doing without CUDA.
    able = (variant for variant in own if not lacks_toolkit_on(host, variant))
    return min(able, key=lambda variant: not host.runs_wheels_for(variant.platform), default=usual)


def _expand(
    matrix: Matrix,
    packages: Sequence[Package],
    nightly: bool,
    targets: tuple[Target, ...] | None,
    locked_arches: LockedArches,
    identities: Sequence[Identity],
) -> Plan:
    variants: list[Variant] = []
    every_cell: list[CompiledVariant] = []
    notes = list(_new_toolkits(matrix.spec, locked_arches))
    if any(matrix.spec.cuda) and all(platform.is_macos for platform in matrix.spec.platforms):
        notes.append("No wheel gets CUDA, since macOS has none and no other platform is named.")
    for index, entry in enumerate(matrix.spec.packages):
        pure = _pure_variant(matrix, index, packages[index], identities[index], nightly)
        declared = pure.package.declared
        if not (pure.has_sdist or pure.package.tree.upstream):
            notes.append(
                f"A nightly of {pure.name} has no sdist, since its own code states its version. "
                "Its wheels get the nightly's version in their metadata."
            )
        cells = [] if declared.pure else list(_cells(matrix, index, pure))
        every_cell += cells
        notes += _unserved_pythons(matrix.spec, entry, pure.package)
        if targets:
            # A toolkit that cannot build the list is refused later, and only if it is asked for.
            custom = (replace(c, group=CUSTOM, targets=targets) if c.cuda else c for c in cells)
            variants += joined_patches(v for v in custom if not is_excluded(matrix.spec, v))
        else:
            labelled = joined_patches(v for c in cells for v in _groups(matrix, c, locked_arches))
            check_gpus_named(matrix, index, labelled)
            variants += [*labelled, *_defaults(matrix, labelled)]
        if declared.pure or declared.pure_env is not None:
            variants.append(pure)
    notes += [*check_exclusions(matrix, every_cell), *dict.fromkeys(_defaults_off_pypi(variants))]
    notes += dict.fromkeys(_triton_notes(matrix, variants))
    if not variants:
        message = "Every wheel is excluded. Remove an exclusion."
        raise matrix.document.error("no-wheels", ("exclude",), message)
    check_names_differ(matrix, variants)
    if nightly:
        nightlies = tuple(dict.fromkeys((v.name, v.identity.version, v.version) for v in variants))
        variants = [replace(variant, nightlies=nightlies) for variant in variants]
    return Plan(matrix, tuple(variants), tuple(notes))


def _new_toolkits(spec: Spec, locked_arches: LockedArches) -> Iterator[str]:
    for cuda in filter(None, spec.cuda):
        if cuda not in BUILD_TOOLKITS:
            targets = "as the lock says" if locked_arches(cuda) else "not yet asked of its nvcc"
            yield (
                f"CUDA {cuda} is newer than this wheelmill. Its GPU targets are {targets}, "
                "and the driver that came with it is not known."
            )


def _package(matrix: Matrix, index: int, fetch: Fetch | None) -> Package:
    entry = matrix.spec.packages[index]
    try:
        if fetch:
            return load_package(fetch(entry), entry)
        assert entry.path, "only a folder needs no fetching"
        return load_package((matrix.root / entry.path).resolve(), entry)
    except InputError as error:
        raise matrix.document.error(error.code, ("packages", index), str(error)) from None


def _setup(matrix: Matrix, index: int, package: Package) -> Setup:
    """With the first of the package's Pythons and torches."""
    spec, entry = matrix.spec, matrix.spec.packages[index]
    torch = None
    if package.torch_abi != "none" or package.declared.triton:
        torch = entry.torch[0] if entry.torch else spec.torch.build
        if not torch and package.declared.triton:
            message = "The Triton script needs a torch. Say which: `torch: {build: 2.10.0}`."
            raise matrix.document.error("needs-torch", ("packages", index), message)
        if not torch:
            message = (
                f"This package builds against torch, since {package.why_torch}. "
                "Say which: `torch: {build: 2.10.0}`. Or, if it needs none, `torch-abi: none`."
            )
            raise matrix.document.error("needs-torch", ("packages", index), message)
    if package.stable_abi:
        _check_torch_range(matrix, package)
    python = next(iter(entry.python), _DEFAULT_PYTHON)
    if _is_abi3(package) and is_free_threaded(python):
        message = (
            f"{package.title} is tagged {package.python_tag}, and Python {python} can neither "
            "build nor load such a wheel. Use the usual build of Python, or drop the tag, which "
            "gives each Python its own wheel."
        )
        raise matrix.document.error("conflict", ("packages", index, "python"), message)
    return Setup(package=package, python=python, torch=torch, torch_index=spec.torch.index)


def _setup_for(matrix: Matrix, index: int, tree: Tree, cuda: Cuda | None) -> Setup:
    """With what `for-cuda` says, so that a line for one version changes no other's wheels."""
    entry = matrix.spec.packages[index].overlaid_for(cuda)
    if tree.recipe:
        tree = replace(tree, recipe=replace(tree.recipe, settings=entry.settings_hash()))
    return _setup(matrix, index, load_package(tree, entry, cuda))


def _pure_variant(
    matrix: Matrix, index: int, package: Package, identity: Identity, nightly: bool
) -> PureVariant:
    """The package's other variants are derived from it, whether it is shipped or not."""
    spec, setup = matrix.spec, _setup(matrix, index, package)
    # The sdists of other people's projects are theirs to publish.
    has_sdist = not package.tree.upstream
    pure = PureVariant(**vars(setup), identity=identity, nightly=None, has_sdist=has_sdist)
    return _as_nightly(pure, spec.release) if nightly else pure


def _as_nightly(pure: PureVariant, release: ReleaseSection) -> PureVariant:
    package, own = pure.package, Version(pure.version)
    if not (commit := package.commit()):
        message = f"--nightly names a commit, and {package.folder} has none. Commit it."
        raise InputError("no-version", message)
    if (tags := package.tags()) is None:
        message = "A nightly must sort above the last release, and this clone has no tags."
        advice = f"Run `git fetch --tags`. If it is shallow: {UNSHALLOW}"
        raise InputError("shallow-clone", f"{message} {advice}")
    released = released_versions(tags, release.tag)
    if release.version and not package.tree.upstream:  # then the tags are not its versions
        released = [] if own.is_devrelease else [own]
    version = nightly_version(own, released, commit.timestamp)
    has_sdist = pure.has_sdist and restated(package.folder, version) is not None
    return replace(pure, nightly=commit, nightly_version=version, has_sdist=has_sdist)


def _is_abi3(package: Package) -> bool:
    return (package.python_tag or "").endswith("abi3")


def _unserved_pythons(spec: Spec, entry: PackageEntry, package: Package) -> Iterator[str]:
    named = dict.fromkeys([*entry.python, *(pair.python for pair in spec.tests)])
    if _is_abi3(package) and (pythons := list(filter(is_free_threaded, named))):
        yield (
            f"{package.title} is tagged {package.python_tag}, so its CUDA wheels neither serve "
            f"Python {listing(pythons)} nor are tested with it."
        )


def _check_torch_range(matrix: Matrix, package: Package) -> None:
    supported = matrix.spec.torch.supported
    for required in package.requirements.torch:
        if supported and required.specifier != supported:
            raise matrix.document.error(
                "conflict",
                ("torch", "supported"),
                f"The matrix supports torch '{supported}', but {package.title} requires "
                f"'{required}'. Make the two the same.",
            )


def _cells(matrix: Matrix, index: int, pure: PureVariant) -> Iterator[CompiledVariant]:
    """One for each CUDA version, platform, Python and torch, with no GPUs yet."""
    spec = matrix.spec
    for cuda in spec.cudas:
        entry = spec.packages[index].overlaid_for(cuda)
        setup = _setup_for(matrix, index, pure.package.tree, cuda)
        package, pythons, torches = setup.package, [setup.python], [setup.torch]
        if not package.python_tag:
            pythons = list(entry.python or dict.fromkeys(p.python for p in spec.tests)) or pythons
        if package.torch_abi == "unstable":
            torches = list(entry.torch) or torches
        platforms = [platform for platform in spec.platforms if cuda in spec.cudas_on(platform)]
        for platform, python, torch in product(platforms, pythons, torches):
            cell = CompiledVariant(
                **vars(replace(pure, package=package, python=python, torch=torch)),
                cuda=cuda,
                targets=(),
                glibc=spec.glibc,
                group=ALL if cuda else CPU,
                platform=platform,
                kind="cuda" if cuda else "cpu",
                torch_pin=spec.torch.pin,
                name_template=entry.name,
                label_template=entry.label or spec.label,
            )
            if platform.is_macos and not is_excluded(spec, cell):
                cell = _for_macos(matrix, index, cell)
            check_templates(matrix, index, cell)
            yield cell


def _for_macos(matrix: Matrix, index: int, cell: CompiledVariant) -> CompiledVariant:
    """With no CUDA to choose, it needs a label only to tell one torch's wheel from another's."""
    try:
        target = read_mac_settings(cell.package, cell.python, cell.platform).target
    except InputError as error:
        raise matrix.document.error(error.code, ("packages", index), str(error)) from None
    label = cell.label_template if cell.pinned_torch else NO_LABEL
    return replace(cell, macos=target, label_template=label)


def _groups(
    matrix: Matrix, cell: CompiledVariant, locked_arches: LockedArches
) -> list[CompiledVariant]:
    spec, variants = matrix.spec, []
    if not cell.cuda:
        return [] if is_excluded(spec, cell) else [replace(cell, size_budget=spec.size.all)]
    groups = spec.groups_of(cell.cuda)
    for group, targets in groups.items():
        budget = spec.size.all if group == ALL else spec.size.group
        variant = replace(cell, group=group, targets=targets, size_budget=budget)
        if is_excluded(spec, variant):
            continue
        if reason := why_toolkit_cannot_target(cell.cuda, targets, locked_arches(cell.cuda)):
            message = f"CUDA {cell.cuda} cannot build this list: {reason}. Change the list."
            if group != ALL:
                message = (
                    f"CUDA {cell.cuda} cannot build the group {group}: {reason}. Change the group, "
                    f"or add under 'exclude': - {{cuda: {cell.cuda}, gpus: {group}}}"
                )
            raise matrix.document.error(
                "unsupported-gpu",
                ("gpus", group) if groups is spec.groups else ("for-cuda",),
                message,
            )
        variants.append(variant)
    if variants and ALL not in groups and not is_excluded(spec, cell):
        every = {target for variant in variants for target in variant.targets}
        if not cell.package.is_triton_only:  # where the JIT serves later GPUs
            every.add(Target(max(every).arch.plain, "ptx"))  # for later GPUs
        variants.append(replace(cell, targets=tuple(sorted(every)), size_budget=spec.size.all))
    return variants


def _defaults(matrix: Matrix, labelled: list[CompiledVariant]) -> list[CompiledVariant]:
    default = matrix.spec.default
    if not default or not labelled:
        return []
    wanted = (default.cuda, default.group if default.cuda else CPU)
    macs = [v for v in labelled if v.platform.is_macos]
    twins = [v for v in labelled if (v.cuda, v.group) == wanted and not v.platform.is_macos]
    if not twins and len(macs) < len(labelled):
        message = "The default variant is excluded, so PyPI would get no CUDA wheel. Pick another."
        raise matrix.document.error("conflict", ("default",), message)
    return [default for some in (twins, macs) if some for default in _without_labels(some)]


def _without_labels(twins: list[CompiledVariant]) -> list[CompiledVariant]:
    # One file name can serve one torch only: the newest that its users will get from PyPI.
    newest = _last_torch(max(twins, key=lambda twin: (_pypi_serves(twin), _last_torch(twin))))
    # One with no label is its own twin.
    twins = [twin for twin in twins if _last_torch(twin) == newest and twin.spelled_label.text]
    return [replace(twin, kind="default") for twin in twins]


def _last_torch(variant: CompiledVariant) -> Version:
    return max(map(Version, (variant.torch or "0", *variant.later_torches)))


def _pypi_serves(variant: CompiledVariant) -> bool:
    torch = variant.pinned_torch
    return not torch or not variant.cuda or is_on_pypi(torch, variant.cuda.major, variant.platform)


def _defaults_off_pypi(variants: list[Variant]) -> Iterator[str]:
    for variant in (v for v in variants if isinstance(v, CompiledVariant)):
        if variant.kind == "default" and variant.cuda and not _pypi_serves(variant):
            yield (
                f"The default wheel of {variant.name} for {variant.platform} needs torch "
                f"{variant.torch} for CUDA {variant.cuda.major}, which PyPI lacks, so a plain "
                "install of it will not work. Choose another CUDA version under 'default'."
            )


def _triton_notes(matrix: Matrix, variants: list[Variant]) -> Iterator[str]:
    for variant in (v for v in variants if isinstance(v, CompiledVariant)):
        has_ptx = any(target.kind == "ptx" for target in variant.targets)
        if variant.package.is_triton_only and (has_ptx or not variant.platform.is_linux):
            message = (
                f"{variant.name} has only Triton kernels, which are precompiled for Linux and "
                f"never to PTX. Take {'+PTX' if has_ptx else variant.platform} out."
            )
            raise matrix.document.error("conflict", ("gpus" if has_ptx else "platforms",), message)
        if variant.package.declared.triton and variant.cuda and not variant.has_triton:
            yield f"On {variant.platform}, {variant.name} has no precompiled Triton kernels."


def is_excluded(spec: Spec, variant: CompiledVariant) -> bool:
    return any(_matches(exclusion, variant) for exclusion in spec.exclude)


def _matches(exclusion: Exclusion, variant: CompiledVariant) -> bool:
    pairs = (
        (tuple(map(canonicalize_name, exclusion.package)), variant.name),
        (exclusion.cuda, variant.cuda),
        (exclusion.groups, variant.group),
        (exclusion.platform, variant.platform),
        (exclusion.python, variant.own_python),
        (exclusion.torch, variant.pinned_torch),
    )
    return all(not listed or value in listed for listed, value in pairs)


def check_exclusions(matrix: Matrix, cells: Sequence[CompiledVariant]) -> Iterator[str]:
    """Refuse those that cannot mean what they say, and name those that leave nothing out."""
    names = list(dict.fromkeys(cell.name for cell in cells))
    for index, exclusion in enumerate(matrix.spec.exclude):
        for name in exclusion.package:
            if canonicalize_name(name) not in names:
                message = f"There is no package '{name}'. {suggest(name, names)}"
                raise matrix.document.error("unknown-name", ("exclude", index, "package"), message)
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
                raise matrix.document.error("conflict", ("exclude", index, key), message)
        group = next(iter(exclusion.groups), ALL)
        if not any(_matches(exclusion, replace(cell, group=group)) for cell in cells):
            where = matrix.document.where(("exclude", index))
            yield f"{where}: This exclusion matches no wheel. Correct it, or remove it."


def compiled_for(variant: Variant, plan: Plan) -> Variant:
    """What is compiled to make the variant: itself, or a wider one to slice it from.

    It does not depend on which wheels are chosen, so neither do a group's bytes.
    """
    if not isinstance(variant, CompiledVariant) or not variant.package.declared.slice:
        return variant
    cell = (other for other in plan.variants if other.cell == variant.cell)
    every = tuple(sorted({target for other in cell for target in other.targets}))
    if every == variant.targets:
        return variant
    return replace(variant, group=ALL, targets=every, kind="cuda")


def sdist_maker(variant: Variant, plan: Plan) -> Variant:
    """The variant whose settings make the sdist that this one's build is compared with.

    A setup.py may list its CUDA sources only when it finds a toolkit, or only for some GPUs. So it
    is a CUDA variant, and the widest, wherever this machine has that toolkit. Those of one CUDA
    version and torch share it.
    """
    host = Platform.host()
    like = variant if isinstance(variant, CompiledVariant) else leading_variant(variant, plan)
    if not isinstance(like, CompiledVariant):
        return like
    if lacks_toolkit_on(host, like):
        return variant
    alike = (v for v in _of_package(like, plan) if (v.cuda, v.torch) == (like.cuda, like.torch))
    able = (other for other in alike if not lacks_toolkit_on(host, other))
    return max(able, key=lambda other: len(other.targets))


def leading_variant(variant: Variant, plan: Plan) -> Variant:
    """The package's default variant, or else its first for CUDA. Its sdist is published."""
    own = _of_package(variant, plan)
    return min(own, key=lambda other: (not other.cuda, other.kind != "default")) if own else variant


def _of_package(variant: Variant, plan: Plan) -> list[CompiledVariant]:
    return [v for v in plan.variants if isinstance(v, CompiledVariant) and v.name == variant.name]
