"""Answer each need from the lock, and refresh the lock."""

import re
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from wheelmill._base.cache import Cache
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest
from wheelmill._plan.plan import Plan
from wheelmill._targets.cuda import CPU, Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import LINUX_X86_64, WINDOWS, Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import checkouts, uv, windows
from wheelmill._toolchain.lockfile import LOCK_FILE, Pin, Solution, read_lock, write_lock
from wheelmill._toolchain.needs import (
    CompilersNeed,
    Need,
    WindowsPackagesNeed,
    WindowsToolkitNeed,
    machines_for,
    of_plan,
    spare_machines_for,
)
from wheelmill._toolchain.prefixes import Prefixes


class Pins:
    def __init__(
        self,
        lock: Path | None,
        cache: Cache,
        channel: str,
        torch_mirror: str | None = None,
        ref: str | None = None,
    ) -> None:
        """What is not pinned is solved, and kept in the cache."""
        self._lock, self._cache, self.prefixes = lock, cache, Prefixes(cache, channel)
        self._torch_mirror = torch_mirror
        self._command = shlex.join(["wheelmill", "lock", *(["--ref", ref] if ref else [])])
        self.is_strict = True  # it refuses a stale lock
        self._noted: set[Need] = set()
        self._settled: dict[Need, Solution] = {}
        self._locked = read_lock(lock) if lock and lock.exists() else {}

    def of(self, need: Need) -> tuple[Pin, ...]:
        return self.solution(need).pins

    def arches_of(self, need: CompilersNeed) -> frozenset[Arch]:
        if not need.cuda:
            return frozenset()
        if need.cuda in BUILD_TOOLKITS:
            return BUILD_TOOLKITS[need.cuda].arches
        # A lock that was written on another kind of machine could not run this nvcc.
        self._settled[need] = solution = self._with_nvcc_answers(need, self.solution(need))
        assert solution.nvcc
        return solution.nvcc.arches

    def locked_arches(self, cuda: Cuda) -> frozenset[Arch] | None:
        """What `lock` learnt of a toolkit that has no row. This solves and installs nothing."""
        entries = (entry for key, entry in self._locked.items() if key.startswith(f"cuda-{cuda}-"))
        return next((entry.nvcc.arches for entry in entries if entry.nvcc), None)

    def solution(self, need: Need) -> Solution:
        if solution := self._settled.get(need) or self._locked_solution(need):
            return solution
        if self._lock and self.is_strict and self._should_hold(need):
            state = "is out of date for" if need.key in self._locked else "does not pin"
            message = f"{self._lock} {state} {need.key}. Run `{self._command}`."
            raise InputError("stale-lock", message)

        if self._lock and need not in self._noted:
            self._noted.add(need)
            self._cache.reporter.note(
                f"{self._lock.name} does not pin {need.key}, so it is solved for this machine. "
                f"`{self._command}` pins it if a release of the matrix needs it."
            )

        if need.kind == "git":  # a branch moves, so an answer is kept for this run alone
            self.settle([need], upgrade=True)
            return self._settled[need]
        return self._kept(need)

    def _kept(self, need: Need) -> Solution:
        def solve(folder: Path) -> None:
            write_lock(folder / LOCK_FILE, {need.key: self._solve(need)})

        name = f"{need.name}-{digest(need)}" + ("-asked" if _must_ask_nvcc(need) else "")
        return read_lock(self._cache.entry("solved", name, solve) / LOCK_FILE)[need.key]

    def settle(self, needs: Iterable[Need], upgrade: bool) -> None:
        """Solve now what the lock lacks, and keep to that answer."""
        for need in needs:
            locked = self._locked_solution(need)
            if need not in self._settled and (upgrade or not (locked and locked.pins)):
                self._settled[need] = self._solve(need, upgrade)

    def refresh(
        self, plans: Sequence[Plan], sources: Iterable[Need], upgrade: bool
    ) -> dict[str, str]:
        """Write the lock, which is the same from any machine. Say what became of each entry."""
        assert self._lock

        def needs_of(machine: Platform) -> list[Need]:
            return list(dict.fromkeys(need for plan in plans for need in of_plan(plan, machine)))

        machines = {machine for plan in plans for machine in machines_for(plan)}
        own = needs_of(Platform.host() if Platform.host() in machines else LINUX_X86_64)
        # On Windows an installed toolkit serves too, so a lock can do without one.
        wanted = [*sources, *(need for need in own if not isinstance(need, WindowsToolkitNeed))]
        self.settle(wanted, upgrade)
        every = dict.fromkeys(need for m in sorted(machines, key=str) for need in needs_of(m))
        wanted += (need for need in every if self._can_settle(need, upgrade))
        for spare in {m for plan in plans for m in spare_machines_for(plan)} - machines:
            # A lock that has done without such a machine is left as it is.
            is_wanted = upgrade or not self._locked or self._was_written_for(spare.conda_subdir)
            if is_wanted and all(self._can_settle(need, upgrade) for need in needs_of(spare)):
                wanted += needs_of(spare)
        solutions, changes = {}, dict.fromkeys(self._locked, "removed")
        for need in wanted:
            old = self._locked.get(need.key)
            new = self._with_nvcc_answers(need, self.solution(need))
            solutions[need.key] = self._settled[need] = new
            changes[need.key] = "kept" if new == old else "updated" if old else "added"
        write_lock(self._lock, solutions)
        self._locked = solutions
        return changes

    def _can_settle(self, need: Need, upgrade: bool) -> bool:
        """What another machine cannot get must not keep this one from building."""
        try:
            self.settle([need], upgrade)
        except InputError as error:
            self._cache.reporter.note(f"{need.key} is not pinned. {error}")
            return False
        return True

    def _locked_solution(self, need: Need) -> Solution | None:
        solution = self._locked.get(need.key)
        if solution and (solution.pins or need.may_be_empty) and solution.specs == need.specs:
            return solution
        if not isinstance(need, CompilersNeed) or need.extras:
            return None
        # An entry with extras pins the compilers beneath them too.
        for key, entry in self._locked.items():
            is_built_on = entry.added and entry.specs[: len(need.specs)] == need.specs
            if is_built_on and re.fullmatch(rf"{need.name}-[0-9a-f]+ on {need.platform}", key):
                return Solution(need.specs, entry.base_pins, entry.nvcc)
        return None

    def _base_of(self, need: CompilersNeed, upgrade: bool | None) -> Solution:
        if upgrade is not None:
            self.settle([need.base], upgrade)
        known = self._settled.get(need.base) or self._locked_solution(need.base)
        return known or self._kept(need.base)

    def _with_nvcc_answers(self, need: Need, solution: Solution) -> Solution:
        if solution.nvcc or not _must_ask_nvcc(need) or need.host != Platform.host():
            return solution
        return replace(solution, nvcc=self.prefixes.ask_nvcc(need, solution))

    def _should_hold(self, need: Need) -> bool:
        """A lock that was not written for this kind of machine cannot be expected to."""
        is_portable = need.kind not in ("conda", "programs")
        return bool(self._locked) if is_portable else self._was_written_for(need.platform)

    def _was_written_for(self, subdir: str) -> bool:
        own = [key for key in self._locked if key.endswith(f" {subdir}")]
        if subdir.startswith("linux-"):  # a Python alone may be for an emulated test
            return any(key.startswith(("cuda-", f"{CPU}-")) for key in own)
        return bool(own)

    def _solve(self, need: Need, upgrade: bool | None = None) -> Solution:
        """`upgrade` is given where the answer is for the lock, and not for the cache."""
        from wheelmill._toolchain import torch_sdk

        base = None
        if isinstance(need, CompilersNeed) and need.extras:
            base = self._base_of(need, upgrade)
        with self._cache.reporter.step(f"Solve {need.key}"):
            if isinstance(need, WindowsPackagesNeed):
                return Solution(need.specs, windows.solve(self.prefixes, need))
            if need.may_be_empty and not self.prefixes.can_solve(need):
                text = f"{self.prefixes.channel_name} has no {need.key}, so none is pinned."
                self._cache.reporter.note(text)
                return Solution(need.specs, ())
            if need.kind == "programs":
                return Solution(need.specs, uv.solve_wheels(need.specs, WINDOWS))
            if need.kind == "conda":
                return self._with_nvcc_answers(need, self.prefixes.solve(need, base))
            if need.kind == "requirements":
                return Solution(need.specs, uv.solve_requirements(need))
            if need.kind == "git":
                return Solution(need.specs, (checkouts.solve(need, self._cache),))
            (requirement,) = need.specs
            name = requirement.split("==")[0]
            if need.kind == "sdist":
                sdist = uv.find_sdist(requirement)
                return Solution(need.specs, (Pin(name, sdist.version, sdist.sha256),))
            wheel, headers = uv.wheels_for(need, requirement, self._torch_mirror)[0], ""
            if need.kind == "headers":
                with tempfile.TemporaryDirectory() as folder:
                    headers = torch_sdk.fetch_headers(wheel.url, Path(folder), self._cache.reporter)
            elif not wheel.sha256:
                raise StepError(f"The index gives no hash for {requirement}. Use another.")
            pin = Pin(name, wheel.version, wheel.sha256, headers_sha256=headers)
            return Solution(need.specs, (pin,))


def _must_ask_nvcc(need: Need) -> TypeGuard[CompilersNeed]:
    return isinstance(need, CompilersNeed) and need.cuda not in (None, *BUILD_TOOLKITS)
