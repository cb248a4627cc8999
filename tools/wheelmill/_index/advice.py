"""Choose a release and one of its wheels, and word the commands that install it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

from packaging.version import Version

from wheelmill._advice.diagnosis import (
    brings_torch,
    diagnose,
    diagnose_cpu_wheel,
    diagnose_torch,
    pypi_torch_for,
    torch_to_install_first,
)
from wheelmill._advice.machine import Machine, Remark, failures
from wheelmill._base.units import format_size, quoted
from wheelmill._index.catalog import Catalog, page_address
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._profile.profile import Profile
from wheelmill._profile.variant_fit import cuda_of_driver
from wheelmill._project.release_section import PAGE
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import WINDOWS
from wheelmill._targets.toolkits import driver_for_gpu, driver_for_ptx
from wheelmill._targets.wheel_variants import UV_FLAGS

# What installers check by a wheel's name and by its link.
_SEEN_BY_INSTALLERS = ("platform", "python", "glibc")
# A wheel for another platform or Python says little of why the machine's own wheel fails.
_DISTANCES = {"platform": 10_000, "python": 100}
NO_GPU_WHEEL = Remark("gpu", "fails", "No wheel with GPU code will run on this machine.")


@dataclass(frozen=True)
class Release:
    version: Version
    entries: Sequence[Entry]  # the yanked ones too
    # It or a later release has GPU code, so a wheel with none does not serve a GPU.
    is_prebuilt: bool

    @cached_property
    def _reaches(self) -> dict[Cuda | None, int]:
        offered = (entry.profile for entry in self.entries if entry.yanked is None)
        return {p.cuda: p.reach for p in sorted(offered, key=lambda profile: profile.reach)}

    def is_all_gpu(self, entry: Entry) -> bool:
        return entry.profile.reach == self._reaches.get(entry.profile.cuda)


def releases_of(catalog: Catalog, name: str) -> dict[Version, Release]:
    """Newest first."""
    releases, candidates, is_prebuilt = {}, catalog.candidates(name), False
    for version, entries in catalog.releases(name).items():
        has_code = any(e.profile.code and not e.profile.compiles_at_run_time for e in entries)
        releases[version] = Release(version, entries, has_code or is_prebuilt)
        is_prebuilt |= has_code and version in candidates
    return releases


@dataclass(frozen=True)
class Advice:
    version: Version | None  # None where every release is yanked
    entries: Sequence[Entry]
    recommended: Entry | None  # for the most GPUs; with no GPU code only where nothing else fits
    smallest: Entry | None  # None where that is the recommended one
    remarks: Mapping[str, list[Remark]]  # on every wheel, by its file name
    obstacles: list[Remark]  # what keeps even the recommended wheel off the GPU
    machine: Machine

    @property
    def ok(self) -> bool:
        return bool(self.recommended) and not self.obstacles

    def fits(self, entry: Entry) -> bool:
        return not failures(self.remarks[entry.file])

    def has_code(self, entry: Entry) -> bool:
        return _has_code(entry, self.machine)

    def is_as_good(self, entry: Entry) -> bool:
        """Whether it serves the machine as well as the recommended wheel, whatever its size."""
        if not self.recommended or not self.fits(entry):
            return False
        best, own = (
            merit(e, self.remarks[e.file], self.machine) for e in (self.recommended, entry)
        )
        return own >= best

    def torch_pin(self, entry: Entry) -> str | None:
        """What to install with the wheel, lest it bring a torch that cannot run."""
        if not brings_torch(entry.profile, self.machine):
            return None
        line = pypi_torch_for(entry.profile, self.machine)
        return line.pin if line else None

    def why_not(self) -> list[str]:
        """What stops the wheel that comes nearest to serving the machine."""
        unfit = [entry for entry in self._nearest_first() if not self.fits(entry)]
        if unfit and self.obstacles in ([], [NO_GPU_WHEEL]):
            # On a GPU, what stops a wheel with no code for any is beside the point.
            useful = (e for e in unfit if e.profile.reach or not self.machine.devices)
            return failures(self.remarks[next(useful, unfit[0]).file])
        return failures(self.obstacles)

    def unfit_by_reason(self) -> dict[str, list[Entry]]:
        """Each index is judged by its wheel for this platform and Python, if it has one."""
        nearest: dict[str, Entry] = {}
        for entry in self._nearest_first():
            nearest.setdefault(entry.wheel.index_name, entry)
        by_reason: dict[str, list[Entry]] = {}
        for entry in nearest.values():
            if reasons := failures(self.remarks[entry.file]):
                by_reason.setdefault(reasons[0], []).append(entry)
        return by_reason

    def _nearest_first(self) -> list[Entry]:
        return sorted(
            self.entries, key=lambda e: (distance(self.remarks[e.file]), -e.profile.reach)
        )


def advise_package(catalog: Catalog, name: str, machine: Machine) -> tuple[Advice, list[Advice]]:
    """For the newest release that fits, and for each later one.

    If none fits, it is the newest with a wheel that at least installs, or else the newest.
    """
    releases, tried = releases_of(catalog, name), list[Advice]()
    for version in catalog.candidates(name):
        if (advice := _advise(releases[version], machine)).ok:
            return advice, tried
        tried.append(advice)
    if not tried:
        return Advice(None, (), None, None, {}, [], machine), []
    place = next((place for place, advice in enumerate(tried) if advice.recommended), 0)
    return tried[place], tried[:place]


def _advise(release: Release, machine: Machine) -> Advice:
    entries = [entry for entry in release.entries if entry.yanked is None]
    remarks = {entry.file: remarks_on(entry, machine) for entry in entries}
    fitting = [entry for entry in entries if not failures(remarks[entry.file])]
    if not fitting:
        return Advice(release.version, entries, None, None, remarks, [], machine)

    merits = {e.file: (*merit(e, remarks[e.file], machine), bool(e.label.text)) for e in fitting}
    best = max(merits.values())
    pool = [entry for entry in fitting if merits[entry.file] == best]
    first = max(pool, key=lambda e: preference(e.profile, release.is_all_gpu(e), machine))
    smallest = min(pool, key=lambda entry: entry.size)
    obstacles = []
    if leaves_gpu_idle(first, release.is_prebuilt, machine):
        obstacles = [NO_GPU_WHEEL]
    elif uses_gpu_through_torch(first.profile):
        obstacles = diagnose_torch(machine)
    smaller = smallest if smallest.size < first.size else None
    return Advice(release.version, entries, first, smaller, remarks, obstacles, machine)


def merit(entry: Entry, remarks: Sequence[Remark], machine: Machine) -> tuple[int, ...]:
    """What no saving in size makes up for.

    The front page ranks wheels for several GPUs by the sum of this for each.
    """
    gpus = {gpu.arch for gpu in machine.devices}
    levels = [entry.profile.support(gpu).level for gpu in gpus]
    limits = sum(remark.topic == "driver" and remark.status == "warning" for remark in remarks)
    # With no code for this machine, the pure wheel beats one with code for another.
    is_pure = not entry.profile.code
    # A wheel for CUDA may hold no kernel of its own, and only call NVIDIA's libraries.
    is_its_kind = bool(is_pure and entry.profile.cuda) if gpus else entry.is_for_cpu
    return (len(gpus) - levels.count("none"), is_pure, is_its_kind, -limits, levels.count("native"))


def preference(profile: Profile, is_all_gpu: bool, machine: Machine) -> tuple[int, ...]:
    """Among wheels of equal merit."""
    cuda, torch = profile.cuda or Cuda(0), machine.torch
    is_like_torch = bool(torch and torch.cuda and torch.cuda.major == cuda.major)
    # An unknown driver is likeliest to run the oldest CUDA.
    sign = 1 if machine.driver else -1
    return (is_all_gpu, is_like_torch, sign * cuda.major, sign * (cuda.minor or 0))


def distance(remarks: Iterable[Remark]) -> int:
    """How far a wheel is from fitting."""
    return sum(_DISTANCES.get(remark.topic, 1) for remark in remarks if failures([remark]))


def leaves_gpu_idle(entry: Entry, is_prebuilt: bool, machine: Machine) -> bool:
    lacks_code = is_prebuilt and not _has_code(entry, machine)
    return bool(machine.devices) and (lacks_code or entry.is_for_cpu)


def uses_gpu_through_torch(profile: Profile) -> bool:
    return profile.uses_gpu and profile.needs_torch


def remarks_on(entry: Entry, machine: Machine) -> list[Remark]:
    remarks = diagnose(entry.profile, machine)
    if entry.other_gpus:
        message = f"It is for other GPUs than NVIDIA's ({entry.other_gpus})."
        return [*remarks, Remark("gpu", "fails", message)]
    if entry.is_for_cpu:
        return [*remarks, *diagnose_cpu_wheel(machine)]
    return [*remarks, *remarks_on_brought_torch(entry.profile, machine)]


def remarks_on_brought_torch(profile: Profile, machine: Machine) -> list[Remark]:
    """Where the machine has no torch, and so installing the wheel takes one from PyPI."""
    if brings_torch(profile, machine) and not pypi_torch_for(profile, machine):
        message = torch_to_install_first(profile) or (
            f"It would bring {profile.torch[0]} from PyPI, where no build suits both it and this "
            f"GPU with driver {machine.driver}. Install one that does from PyTorch's own index "
            "first, or update the driver."
        )
        return [Remark("torch", "fails", message)]
    lacks_torch = profile.needs_torch and machine.devices and not machine.torch
    if lacks_torch and machine.platform == WINDOWS and not torch_to_install_first(profile):
        message = "PyPI's torch for Windows has no CUDA, so install one from PyTorch's index first."
        return [Remark("torch", "warning", message)]
    return []


def _has_code(entry: Entry, machine: Machine) -> bool:
    levels = [entry.profile.support(gpu.arch).level for gpu in machine.devices]
    return bool(levels) and "none" not in levels


@dataclass(frozen=True)
class Pick:
    copy: AutoEntry
    source: Entry
    since_driver: int | None = None  # set where the driver is not known, and matters


@dataclass(frozen=True)
class AutoAdvice:
    """A tool has a pick only if that serves the machine as well as the recommended wheel does."""

    uv: Sequence[Pick]  # by the driver, oldest first. There is one where that is known
    pip: Pick | None

    def picks_of(self, tool: str) -> Sequence[Pick]:
        return self.uv if tool == "uv" else [self.pip] if self.pip else []


def advise_auto(copies: Iterable[AutoEntry], advice: Advice) -> AutoAdvice:
    if not advice.recommended:
        return AutoAdvice((), None)
    sources = {entry.file: entry for entry in advice.entries}
    version = advice.recommended.auto_version
    seen = [
        copy
        for copy in copies
        if copy.wheel.version == version
        and copy.source in sources
        and not any(
            remark.status == "fails" and remark.topic in _SEEN_BY_INSTALLERS
            for remark in advice.remarks[copy.source]
        )
    ]

    def pick(copy: AutoEntry | None, since_driver: int | None = None) -> Pick | None:
        is_good = copy and advice.is_as_good(sources[copy.source])
        return Pick(copy, sources[copy.source], since_driver) if copy and is_good else None

    # With several GPUs, uv looks at the newest alone.
    gpu = max((device.arch for device in advice.machine.devices), default=None)
    plain = _plain(seen)
    if not gpu:
        picks = [pick(plain)]
    elif driver := advice.machine.driver:
        picks = [pick(_variant(seen, gpu, cuda_of_driver(driver.major)) or plain)]
    else:
        picks = [pick(*step) for step in _by_driver(seen, gpu)] or [pick(plain)]
    return AutoAdvice(list(filter(None, picks)) if all(picks) else (), pick(plain))


def _plain(copies: Iterable[AutoEntry]) -> AutoEntry | None:
    plain = (copy for copy in copies if not copy.properties)
    return max(plain, key=lambda copy: (not copy.is_pure, copy.wheel.build), default=None)


def _variant(copies: Iterable[AutoEntry], gpu: Arch, cuda: Cuda) -> AutoEntry | None:
    ranks = [
        (copy.properties.rank(gpu, cuda), copy)
        for copy in sorted(copies, key=lambda copy: copy.wheel.variant or "")
        if copy.properties and copy.properties.takes_gpu(gpu) and copy.properties.takes_driver(cuda)
    ]
    return max(ranks, key=lambda row: row[0])[1] if ranks else None


def _by_driver(copies: Sequence[AutoEntry], gpu: Arch) -> list[tuple[AutoEntry, int]]:
    """Each variant that the GPU can get, with the driver from which on it does."""
    bounds = (cuda for copy in copies if copy.properties for cuda in copy.properties.lower_bounds)
    steps: list[tuple[AutoEntry, int]] = []
    for driver in sorted({max(driver_for_gpu(gpu), driver_for_ptx(cuda)) for cuda in bounds}):
        copy = _variant(copies, gpu, cuda_of_driver(driver))
        if copy and not (steps and steps[-1][0] is copy):
            steps.append((copy, driver))
    return steps


def describe_picks(picks: Sequence[Pick]) -> str:
    """Such as `cu128-sm90 (1.2 MB), or cu130-sm90 (1.1 MB) from driver 580`."""
    first, *later = picks
    words = (f"{_name(pick)} from driver {pick.since_driver}" for pick in later)
    return ", or ".join([_name(first), *words])


def _name(pick: Pick) -> str:
    return f"{pick.source.wheel.index_name} ({format_size(pick.copy.size)})"


def install_commands(entry: Entry, site: str, torch_pin: str | None = None) -> dict[str, str]:
    """`site` ends in a slash.

    The index is an extra one, so dependencies resolve as before, and nothing asks to upgrade, so
    a torch that fits is kept. No public index takes a local version, so none can outbid the pin.
    """
    torch = f' "{torch_pin}"' if torch_pin else ""
    if not entry.wheel.version.local:
        # Every variant would satisfy a pin of the bare version.
        pin = quoted(f"{entry.wheel.name} @ {entry.url or site + quote(entry.path)}") + torch
        # As one of a project's sources, the address would outlast the next `uv add`.
        add = f"uv add --raw {pin}"
        return {"pip": f"pip install {pin}", "uv": f"uv pip install {pin}", "uv_add": add}
    pin = quoted(f"{entry.wheel.name}=={entry.wheel.version}") + torch
    index = quoted(site + page_address(entry.in_site(entry.index_folders[-1], PAGE)))
    pip = f"pip install {pin} --extra-index-url {index}"
    uv = f"uv pip install {pin} --index {index}"
    if entry.pages and not entry.indexes:
        page = quoted(site + page_address(entry.in_site(entry.pages[-1])))
        pip = f"pip install {pin} --find-links {page}"
        uv = f"uv {pip}"
    if entry.wheel.is_auto:
        uv += f" {UV_FLAGS}"
    # A project remembers an index, and would forget a page for --find-links.
    return {"pip": pip, "uv": uv, "uv_add": f"uv add {pin} --index {index}"}
