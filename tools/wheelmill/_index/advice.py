"""Choose among the wheels of one release, for `doctor` and for the front page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wheelmill._advice.diagnosis import diagnose
from wheelmill._advice.machine import Machine
from wheelmill._advice.remark import Remark, failures
from wheelmill._advice.torch_fit import (
    brings_torch,
    diagnose_torch,
    pypi_torch_for,
    torch_to_install_first,
)
from wheelmill._index.entry import Entry
from wheelmill._targets.cuda import Cuda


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

    def merit(entry: Entry) -> tuple[tuple[bool, bool, int, int], bool]:
        return _merit(entry, remarks, machine), bool(entry.wheel.version.local)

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
    if not _has_code(recommended, machine) and machine.devices and is_prebuilt:
        obstacles = [Remark("gpu", "fails", "No wheel with GPU code will run on this machine.")]
    elif recommended.profile.uses_gpu and recommended.profile.needs_torch:
        obstacles = diagnose_torch(machine)
    is_smaller = smallest.size < recommended.size
    return Advice(
        entries, recommended, smallest if is_smaller else None, remarks, obstacles, machine
    )


def _merit(
    entry: Entry, remarks: Mapping[str, list[Remark]], machine: Machine
) -> tuple[bool, bool, int, int]:
    """What no saving in size makes up for."""
    supports = (entry.profile.support(gpu.arch) for gpu in machine.devices)
    native = sum(support.level == "native" for support in supports)
    limits = sum(r.topic == "driver" and r.status == "warning" for r in remarks[entry.file])
    # With no code for this machine, the pure wheel beats one with code for another.
    is_pure = not entry.profile.code
    return (_has_code(entry, machine), is_pure, -limits, native)


def _remarks(entry: Entry, machine: Machine) -> list[Remark]:
    profile = entry.profile
    remarks = diagnose(profile, machine)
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
