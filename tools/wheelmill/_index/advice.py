"""Choose among the wheels of one release, for `doctor` and for the front page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wheelmill._index.entry import Entry
from wheelmill._support.diagnosis import Remark, diagnose, diagnose_torch, failures
from wheelmill._support.machine import Machine
from wheelmill._targets.cuda import Cuda


@dataclass(frozen=True)
class Advice:
    entries: Sequence[Entry]
    recommended: Entry | None  # for the most GPUs; with no GPU code only where nothing else fits
    smallest: Entry | None  # None where that is the recommended one
    remarks: Mapping[str, list[Remark]]  # on every wheel, by its file name
    obstacles: list[Remark]  # what keeps even the recommended wheel off the GPU

    @property
    def ok(self) -> bool:
        return bool(self.recommended) and not self.obstacles

    def fits(self, entry: Entry) -> bool:
        return not failures(self.remarks[entry.file])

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
    remarks = {entry.file: diagnose(entry.profile, machine) for entry in entries}
    fitting = [entry for entry in entries if not failures(remarks[entry.file])]
    if not fitting:
        return Advice(entries, None, None, remarks, [])

    def merit(entry: Entry) -> tuple[bool, int, bool]:
        """What no saving in size makes up for."""
        supports = (entry.profile.support(gpu.arch) for gpu in machine.devices)
        native = sum(support.level == "native" for support in supports)
        return (bool(entry.profile.code), native, bool(entry.wheel.version.local))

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
    if recommended.profile.code and recommended.profile.torch:
        obstacles = diagnose_torch(machine)
    elif not recommended.profile.code and machine.devices and any(e.profile.code for e in entries):
        obstacles = [Remark("gpu", "fails", "No wheel with GPU code will run on this machine.")]
    is_smaller = smallest.size < recommended.size
    return Advice(entries, recommended, smallest if is_smaller else None, remarks, obstacles)
