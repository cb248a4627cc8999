"""Which copies of a release's wheels go into the index `auto`, and under which names.

An installer chooses among the files of one version. So the copies share a local version, `+auto`,
and keep in it only what no installer can choose by: the torch, and the CUDA libraries, that a wheel
must be loaded with (`Entry.auto_version`).
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from packaging.version import Version

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import listing
from wheelmill._base.files import atomic_path
from wheelmill._index.catalog import Catalog
from wheelmill._index.entry import SOURCE_FILE, AutoEntry, Entry
from wheelmill._profile.variant_fit import offered_gpus, properties_for
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import LINUX_X86_64
from wheelmill._targets.wheel_variants import VARIANT_FILE, Properties, write_variants
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.pack import read_info_file, read_metadata, repack, with_fields


@dataclass(frozen=True)
class Copy:
    source: Entry
    build: int = 0  # a later plain wheel outranks an earlier by this
    variant: tuple[str, Properties] | None = None

    @property
    def version(self) -> Version:
        return self.source.auto_version

    @property
    def stem(self) -> str:
        return f"{self.source.wheel.name.replace('-', '_')}-{self.version}"

    @property
    def file(self) -> str:
        tags = self.source.file.removesuffix(".whl").split("-")[-3:]
        parts = [self.stem, self.build, *tags, self.variant and self.variant[0]]
        return "-".join(str(part) for part in parts if part) + ".whl"


def plan_copies(catalog: Catalog, at_hand: Collection[str], reporter: Reporter) -> list[Copy]:
    """The copies that the catalog lacks, of those of its wheels whose names are `at_hand`."""
    wheels = [entry for entry in catalog.wheels if entry.file in at_hand and _is_for_auto(entry)]
    sources = {entry.file: entry for entry in catalog.wheels}
    made = [_as_copy(entry, sources.get(entry.source, entry)) for entry in catalog.auto]
    new: list[Copy] = []
    # The pure wheel goes last, as it depends on the others. The commonest gets the plainest label.
    rivals_of: dict[object, list[Entry]] = {}
    for entry in sorted(wheels, key=lambda e: (e.is_pure, LINUX_X86_64 not in e.wheel.platforms)):
        rivals_of.setdefault(_slot(entry), []).append(entry)
    for slot, rivals in rivals_of.items():
        first = rivals[0]
        if first.is_pure and _lacks_a_plain_wheel(first, catalog.wheels, [*made, *new]):
            continue
        plains = [copy for copy in made if _slot(copy.source) == slot and not copy.variant]
        earlier = max(plains, key=lambda copy: copy.build, default=None)
        plain = _plain(rivals, earlier)
        if not plain:
            reporter.note(
                f"auto/ has no plain wheel beside {first.file}, since the release has no all-GPU "
                "wheel like it. Only uv can install from there, and only on the groups' GPUs."
            )
        elif plain is not earlier:
            new.append(plain)
        for entry, properties in _variants(rivals, plain, reporter):
            known = [*made, *new]
            if not any(copy.variant and copy.source.file == entry.file for copy in known):
                new.append(Copy(entry, variant=(_label(entry, properties, known), properties)))
    return new


def _has_a_choice(catalog: Catalog) -> bool:
    """Whether an installer could tell some wheels apart. Users of an `auto` have its address."""
    if catalog.auto:
        return True
    copies = plan_copies(catalog, {entry.file for entry in catalog.wheels}, Reporter())
    return any(copy.variant for copy in copies)


def _is_for_auto(entry: Entry) -> bool:
    """A label such as rocm6 or cpu is for users who ask for it."""
    return bool(not entry.label.text or entry.label.cuda or entry.profile.code)


def _as_copy(entry: AutoEntry, source: Entry) -> Copy:
    label, properties = entry.wheel.variant, entry.properties
    return Copy(source, entry.wheel.build, (label, properties) if label and properties else None)


def _slot(entry: Entry) -> object:
    """Equal for the wheels among which an installer would have to choose."""
    return (entry.wheel.name, entry.auto_version, entry.audience)


def _plain(rivals: Sequence[Entry], earlier: Copy | None) -> Copy | None:
    best = max((e for e in rivals if not e.label.names_a_group), key=_merit, default=None)
    if not best or (earlier and _merit(best) <= _merit(earlier.source)):
        return earlier
    return Copy(best, build=earlier.build + 1 if earlier else 0)


def _merit(entry: Entry) -> tuple[bool, bool, int, int, int]:
    """The most drivers, then the most GPUs, then the oldest toolkit, whose PTX asks least."""
    profile, cuda = entry.profile, entry.profile.cuda or Cuda(0)
    age = -(100 * cuda.major + (cuda.minor or 0))
    driver = profile.oldest_driver or 0
    return (entry.yanked is None, bool(profile.code), -driver, profile.reach, age)


def _variants(
    rivals: Sequence[Entry], plain: Copy | None, reporter: Reporter
) -> Iterator[tuple[Entry, Properties]]:
    """Each group's wheel, and an all-GPU wheel where some GPU has machine code in no other."""
    groups = [entry for entry in rivals if entry.label.names_a_group]
    others = [entry for entry in rivals if entry not in groups and entry.label.text]
    rows = plain.source.profile.gpus if plain else {}
    served = {gpu for gpu in rows if plain and plain.source.profile.support(gpu).level == "native"}
    for entry in (*groups, *sorted(others, key=_merit, reverse=True)):
        properties = None if entry.profile.compiles_at_run_time else properties_for(entry.profile)
        offered = offered_gpus(properties, entry.profile) if properties else []
        if entry in groups:
            _note_gpus_left_out(entry, offered, reporter)
        if properties and (entry in groups or not served.issuperset(offered)):
            served.update(offered)
            yield entry, properties


def _note_gpus_left_out(entry: Entry, offered: Collection[Arch], reporter: Reporter) -> None:
    if entry.profile.compiles_at_run_time or not entry.profile.code:
        reporter.note(f"auto/ leaves out {entry.file}: its files do not tell which GPUs it is for.")
    elif left := sorted({target.arch.plain for target in entry.profile.code} - set(offered)):
        reporter.note(
            f"auto/ does not offer {entry.file} to GPU {listing(left)}: a wheel variant for that "
            "would also reach a GPU of its generation on which this wheel does not fully run."
        )


def _label(entry: Entry, properties: Properties, known: Iterable[Copy]) -> str:
    """Within a version, a label stands for one set of properties, and names one file."""
    label = entry.label.without_torch or "gpu"
    if not entry.label.names_a_group:
        label += "_all"  # sorts after cu128.NAME, so a group wins a tie
    taken = {
        copy.variant[0]
        for copy in known
        if copy.variant
        and (copy.source.wheel.name, copy.version) == (entry.wheel.name, entry.auto_version)
        and (copy.variant[1] != properties or copy.source.wheel.tags == entry.wheel.tags)
    }
    by_platform = f"{label}.{entry.wheel.platforms[0].machine or 'any'}"
    choices = chain([label, by_platform], (f"{by_platform}.{n}" for n in count(2)))
    return next(choice for choice in choices if choice not in taken)


def _lacks_a_plain_wheel(pure: Entry, wheels: Iterable[Entry], copies: Iterable[Copy]) -> bool:
    """Then pip would take the pure wheel, and say nothing, where users expect GPU code."""
    release = (pure.wheel.name, pure.wheel.release)
    others = (e for e in wheels if (e.wheel.name, e.wheel.release) == release and not e.is_pure)
    plain = {_slot(copy.source) for copy in copies if not copy.variant}
    return any(_slot(entry) not in plain for entry in others if _is_for_auto(entry))


def make_auto_files(
    catalog: Catalog, wheels: Sequence[DistFile], folder: Path, reporter: Reporter
) -> list[DistFile]:
    """Write into `folder` the copies of `wheels` that `catalog`, which lists them, still lacks."""
    sources = {wheel.name: wheel for wheel in wheels}
    copies = plan_copies(catalog, sources, reporter) if _has_a_choice(catalog) else []
    if copies:
        with reporter.step("Making the wheels of auto/"):
            for copy in copies:
                _write_copy(copy, sources[copy.source.file], folder / copy.file)
    return [DistFile.read(folder / copy.file) for copy in copies]


def _write_copy(copy: Copy, source: DistFile, output: Path) -> None:
    wheel_file = read_info_file(source.path, "WHEEL") or b""
    files = {
        "METADATA": with_fields(read_metadata(source.path), Version=[str(copy.version)]),
        "WHEEL": with_fields(wheel_file, Build=[str(copy.build)] if copy.build else []),
        SOURCE_FILE: f"{source.name}\n".encode(),
    }
    if copy.variant:
        files[VARIANT_FILE] = write_variants(dict([copy.variant])).encode()
    with atomic_path(output) as partial:
        repack(source.path, partial, copy.stem, files)
        source.require_unchanged()
