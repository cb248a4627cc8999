"""Choose among the wheels of one release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from wheelmill._doctor.diagnosis import Remark, diagnose, diagnose_torch, failures
from wheelmill._doctor.machine import Machine
from wheelmill._index.entry import Entry


@dataclass(frozen=True)
class Advice:
    recommended: Entry | None  # for the most GPUs; with no GPU code only where nothing else fits
    smallest: Entry | None  # None where that is the recommended one
    remarks: Mapping[str, list[Remark]]  # on every wheel, by its file name
    obstacles: list[Remark]  # what keeps even the recommended wheel off the GPU

    @property
    def ok(self) -> bool:
        return bool(self.recommended) and not self.obstacles

    def fits(self, entry: Entry) -> bool:
        return not failures(self.remarks[entry.file])

    def unfit_variants(self, entries: Sequence[Entry]) -> dict[str, list[Entry]]:
        """By reason. Each is judged by its wheel for this platform and Python, if it has one."""

        def distance(entry: Entry) -> tuple[bool, bool, int]:
            remarks = self.remarks[entry.file]
            topics = {remark.topic for remark in remarks if remark.status == "fails"}
            return ("platform" in topics, "python" in topics, len(failures(remarks)))

        nearest: dict[str, Entry] = {}
        for entry in sorted(entries, key=distance):
            nearest.setdefault(entry.index_name, entry)
        by_reason: dict[str, list[Entry]] = {}
        for entry in nearest.values():
            if reasons := failures(self.remarks[entry.file]):
                by_reason.setdefault(reasons[0], []).append(entry)
        return by_reason


def advise(entries: Sequence[Entry], machine: Machine) -> Advice:
    remarks = {entry.file: diagnose(entry.profile, entry.tags, machine) for entry in entries}
    fitting = [entry for entry in entries if not failures(remarks[entry.file])]
    if not fitting:
        return Advice(None, None, remarks, [])

    def merit(entry: Entry) -> tuple[bool, int, bool]:
        """What no saving in size makes up for."""
        supports = (entry.profile.support(gpu.arch) for gpu in machine.devices)
        native = sum(support.level == "native" for support in supports)
        return (bool(entry.profile.code), native, bool(entry.version.local))

    def preference(entry: Entry) -> tuple[bool, bool, list[int]]:
        profile, torch = entry.profile, machine.torch
        cuda = Version(profile.cuda or "0")
        peers = (other.profile for other in entries if other.profile.cuda == profile.cuda)
        is_all_gpu = profile.reach == max(peer.reach for peer in peers)
        is_like_torch = bool(torch and torch.cuda and torch.cuda[0] == cuda.major)
        # An unknown driver is likeliest to run the oldest CUDA.
        return (is_all_gpu, is_like_torch, [n if machine.driver else -n for n in cuda.release])

    best = max(map(merit, fitting))
    pool = [entry for entry in fitting if merit(entry) == best]
    recommended = max(pool, key=preference)
    smallest = min(pool, key=lambda entry: entry.size)
    obstacles = []
    if recommended.profile.code and recommended.profile.torch is not None:
        obstacles = diagnose_torch(machine)
    elif not recommended.profile.code and machine.devices and any(e.profile.code for e in entries):
        obstacles = [Remark("gpu", "fails", "No wheel with GPU code will run on this machine.")]
    is_smaller = smallest.size < recommended.size
    return Advice(recommended, smallest if is_smaller else None, remarks, obstacles)
