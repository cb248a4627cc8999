"""Choose among the wheels of one release, and word the commands that install them."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from wheelmill._advice.diagnosis import (
    brings_torch,
    diagnose,
    diagnose_cpu_wheel,
    diagnose_torch,
    pypi_torch_for,
    torch_to_install_first,
)
from wheelmill._advice.machine import Machine, Remark, failures
from wheelmill._base.units import format_size
from wheelmill._index.catalog import page_address
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._profile.variant_fit import cuda_of_driver
from wheelmill._project.release_section import PAGE
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.toolkits import driver_for_gpu, driver_for_ptx
from wheelmill._targets.wheel_variants import UV_FLAGS

# What installers check by a wheel's name and by its link.
_SEEN_BY_INSTALLERS = ("platform", "python", "glibc")


@dataclass(frozen=True)
class Advice:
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
        best, own = (_merit(e, self.remarks, self.machine) for e in (self.recommended, entry))
        return own >= best

    def among(self, entries: Sequence[Entry]) -> "Advice":
        """The advice for the same machine, if only these of the wheels were there."""
        return _choose(entries, self.remarks, self.machine)

    def torch_pin(self, entry: Entry) -> str | None:
        """What to install with the wheel, lest it bring a torch that cannot run."""
        if not brings_torch(entry.profile, self.machine):
            return None
        line = pypi_torch_for(entry.profile, self.machine)
        return line.pin if line else None

    def unfit_by_reason(self) -> dict[str, list[Entry]]:
        """Each index is judged by its wheel for this platform and Python, if it has one."""

        def distance(entry: Entry) -> tuple[bool, bool, int]:
            remarks = self.remarks[entry.file]
            topics = {remark.topic for remark in remarks if remark.status == "fails"}
            return ("platform" in topics, "python" in topics, len(failures(remarks)))

        nearest: dict[str, Entry] = {}
        for entry in sorted(self.entries, key=distance):
            nearest.setdefault(entry.wheel.index_name, entry)
        by_reason: dict[str, list[Entry]] = {}
        for entry in nearest.values():
            if reasons := failures(self.remarks[entry.file]):
                by_reason.setdefault(reasons[0], []).append(entry)
        return by_reason


def advise(entries: Sequence[Entry], machine: Machine) -> Advice:
    return _choose(entries, {entry.file: _remarks(entry, machine) for entry in entries}, machine)


def _choose(
    entries: Sequence[Entry], remarks: Mapping[str, list[Remark]], machine: Machine
) -> Advice:
    fitting = [entry for entry in entries if not failures(remarks[entry.file])]
    if not fitting:
        return Advice(entries, None, None, remarks, [], machine)

    def merit(entry: Entry) -> tuple[tuple[bool, bool, bool, int, int], bool]:
        return _merit(entry, remarks, machine), bool(entry.label.text)

    def preference(entry: Entry) -> tuple[bool, bool, list[int]]:
        profile, torch = entry.profile, machine.torch
        cuda = profile.cuda or Cuda(0)
        peers = (other.profile for other in entries if other.profile.cuda == profile.cuda)
        is_all_gpu = profile.reach == max(peer.reach for peer in peers)
        is_like_torch = bool(torch and torch.cuda and torch.cuda.major == cuda.major)
        # An unknown driver is likeliest to run the oldest CUDA.
        return (
            is_all_gpu,
            is_like_torch,
            [n if machine.driver else -n for n in (cuda.major, cuda.minor or 0)],
        )

    best = max(map(merit, fitting))
    pool = [entry for entry in fitting if merit(entry) == best]
    recommended = max(pool, key=preference)
    smallest = min(pool, key=lambda entry: entry.size)
    obstacles = []
    is_prebuilt = any(e.profile.code and not e.profile.compiles_at_run_time for e in entries)
    lacks_code = is_prebuilt and not _has_code(recommended, machine)
    if machine.devices and (lacks_code or recommended.is_for_cpu):
        obstacles = [Remark("gpu", "fails", "No wheel with GPU code will run on this machine.")]
    elif recommended.profile.uses_gpu and recommended.profile.needs_torch:
        obstacles = diagnose_torch(machine)
    is_smaller = smallest.size < recommended.size
    return Advice(
        entries, recommended, smallest if is_smaller else None, remarks, obstacles, machine
    )


def _merit(
    entry: Entry, remarks: Mapping[str, list[Remark]], machine: Machine
) -> tuple[bool, bool, bool, int, int]:
    """What no saving in size makes up for."""
    supports = (entry.profile.support(gpu.arch) for gpu in machine.devices)
    native = sum(support.level == "native" for support in supports)
    limits = sum(r.topic == "driver" and r.status == "warning" for r in remarks[entry.file])
    # With no code for this machine, the pure wheel beats one with code for another.
    is_pure = not entry.profile.code
    # A wheel for CUDA may hold no kernel of its own, and only call NVIDIA's libraries.
    is_its_kind = bool(is_pure and entry.profile.cuda) if machine.devices else entry.is_for_cpu
    return (_has_code(entry, machine), is_pure, is_its_kind, -limits, native)


def _remarks(entry: Entry, machine: Machine) -> list[Remark]:
    profile = entry.profile
    remarks = diagnose(profile, machine)
    if entry.other_gpus:
        message = f"It is for other GPUs than NVIDIA's ({entry.other_gpus})."
        return [*remarks, Remark("gpu", "fails", message)]
    if entry.is_for_cpu:
        return [*remarks, *diagnose_cpu_wheel(machine)]
    if brings_torch(profile, machine) and not pypi_torch_for(profile, machine):
        message = torch_to_install_first(profile) or (
            f"It would bring {profile.torch[0]} from PyPI, where no build suits both it and this "
            f"GPU with driver {machine.driver}. Install one that does from PyTorch's own index "
            "first, or update the driver."
        )
        remarks.append(Remark("torch", "fails", message))
    return remarks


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
    if entry.wheel.version.local:
        pin = _quoted(f"{entry.wheel.name}=={entry.wheel.version}") + torch
        index = _quoted(site + page_address(entry.in_site(entry.index_folders[-1], PAGE)))
        pip = f"pip install {pin} --extra-index-url {index}"
        uv = f"uv pip install {pin} --index {index}"
        if entry.pages and not entry.indexes:
            page = _quoted(site + page_address(entry.in_site(entry.pages[-1])))
            pip = f"pip install {pin} --find-links {page}"
            uv = f"uv {pip}"
        if entry.wheel.is_auto:
            return {"uv": f"{uv} {UV_FLAGS}", "pip": pip}
        return {"pip": pip, "uv": uv}
    # Every variant would satisfy a pin of the bare version.
    url = entry.url or site + quote(entry.path)
    pin = _quoted(f"{entry.wheel.name} @ {url}") + torch
    return {"pip": f"pip install {pin}", "uv": f"uv pip install {pin}"}


def _quoted(word: str) -> str:
    """Double quotes where they are enough, since Windows knows no others."""
    if re.fullmatch(r"[\w:/.%~-]+", word, re.ASCII):
        return word
    return f'"{word}"' if re.fullmatch(r"[\w:/.%~=+@ -]+", word, re.ASCII) else shlex.quote(word)
