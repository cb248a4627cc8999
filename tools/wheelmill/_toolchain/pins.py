"""Answer each need from the lock, and refresh the lock."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.errors import InputError
from wheelmill._base.files import digest
from wheelmill._targets.cuda import CPU, Cuda
from wheelmill._targets.gpus import Arch
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import checkouts, uv
from wheelmill._toolchain.lockfile import LOCK_FILE, Pin, Solution, read_lock, write_lock
from wheelmill._toolchain.needs import CompilersNeed, Need
from wheelmill._toolchain.prefixes import Prefixes
from wheelmill._toolchain.uv import Index


class Pins:
    def __init__(
        self, lock: Path | None, cache: Cache, channel: str, torch_mirror: str | None = None
    ) -> None:
        """What is not pinned is solved, and kept in the cache."""
        self._lock, self._cache, self.prefixes = lock, cache, Prefixes(cache, channel)
        self._torch_mirror = torch_mirror
        self.is_strict = True  # it refuses a stale lock
        self._noted: set[Need] = set()
        self._settled: dict[Need, Solution] = {}
        self._locked = read_lock(lock) if lock and lock.exists() else {}

    def of(self, need: Need) -> tuple[Pin, ...]:
        return self._solution(need).pins

    def arches_of(self, need: CompilersNeed) -> frozenset[Arch]:
        if not need.cuda:
            return frozenset()
        if need.cuda in BUILD_TOOLKITS:
            return BUILD_TOOLKITS[need.cuda].arches
        answers = self._solution(need).nvcc
        assert answers, "without them, the need counts as not solved"
        return answers.arches

    def locked_arches(self, cuda: Cuda) -> frozenset[Arch] | None:
        """What `lock` learnt of a toolkit that has no row. This solves and installs nothing."""
        entries = (entry for key, entry in self._locked.items() if key.startswith(f"cuda-{cuda}-"))
        return next((entry.nvcc.arches for entry in entries if entry.nvcc), None)

    def _solution(self, need: Need) -> Solution:
        if solution := self._settled.get(need) or self._locked_solution(need):
            return solution
        if self._lock and self.is_strict and self._should_hold(need):
            state = "is out of date for" if need.key in self._locked else "does not pin"
            message = f"{self._lock} {state} {need.key}. Run `wheelmill lock`."
            raise InputError("stale-lock", message)

        if self._lock and need not in self._noted:
            self._noted.add(need)
            self._cache.reporter.note(
                f"{self._lock.name} does not pin {need.key}, so it is solved for this machine. "
                "`wheelmill lock`, run here, pins it if the matrix names it."
            )

        if need.kind == "git":  # a branch moves, so an answer is kept for this run alone
            self.settle([need], upgrade=True)
            return self._settled[need]

        def solve(folder: Path) -> None:
            write_lock(folder / LOCK_FILE, {need.key: self._solve(need)})

        name = f"{need.name}-{digest(need)}" + ("-asked" if _must_ask_nvcc(need) else "")
        return read_lock(self._cache.entry("solved", name, solve) / LOCK_FILE)[need.key]

    def settle(self, needs: Iterable[Need], upgrade: bool) -> None:
        """Solve now what the lock lacks, and keep to that answer."""
        for need in needs:
            if need not in self._settled and (upgrade or not self._locked_solution(need)):
                self._settled[need] = self._solve(need)

    def refresh(self, needs: Iterable[Need], host: str, upgrade: bool) -> dict[str, str]:
        """Write the lock, and say what became of each entry. Other hosts' entries are kept."""
        assert self._lock
        solutions, changes = {}, {}
        for need in needs:
            old = self._locked.get(need.key)
            self.settle([need], upgrade)
            new = self._settled.get(need) or self._locked[need.key]
            solutions[need.key] = new
            changes[need.key] = "kept" if new == old else "updated" if old else "added"
        for key, solution in self._locked.items():
            if key not in solutions:
                if self._owner(key) != host:
                    solutions[key] = solution
                changes[key] = "kept" if key in solutions else "removed"
        write_lock(self._lock, solutions)
        self._locked = solutions
        return changes

    def _locked_solution(self, need: Need) -> Solution | None:
        solution = self._locked.get(need.key)
        if not solution or not solution.pins or solution.specs != need.specs:
            return None
        return None if _must_ask_nvcc(need) and not solution.nvcc else solution

    def _should_hold(self, need: Need) -> bool:
        """A lock that was written on another kind of machine cannot be expected to."""
        is_portable = need.kind != "conda"
        return bool(self._locked) if is_portable else self._has_compilers_for(need.platform)

    def _owner(self, key: str) -> str:
        """The kind of host that uses an entry. What serves a cross build belongs to x86-64."""
        subdir = key.rsplit(" ", 1)[-1]
        is_host = subdir.startswith("linux-") and self._has_compilers_for(subdir)
        return subdir if is_host else "linux-64"

    def _has_compilers_for(self, subdir: str) -> bool:
        own = (key for key in self._locked if key.endswith(f" {subdir}"))
        return any(key.startswith(("cuda-", f"{CPU}-")) for key in own)

    def _solve(self, need: Need) -> Solution:
        from wheelmill._toolchain import torch_sdk

        with self._cache.reporter.step(f"Solve {need.key}"):
            if need.kind == "conda":
                return self.prefixes.solve(need)
            if need.kind == "requirements":
                return Solution(need.specs, uv.solve_requirements(need))
            if need.kind == "git":
                return Solution(need.specs, (checkouts.solve(need, self._cache),))
            (requirement,) = need.specs
            name = requirement.split("==")[0]
            if need.kind == "sdist":
                sdist = uv.find_sdist(requirement)
                return Solution(need.specs, (Pin(name, sdist.version, sdist.sha256),))
            index = Index.of_need(need, self._torch_mirror)
            wheel, headers = index.find_wheels(requirement, need.platform)[0], ""
            if need.kind == "headers":
                with tempfile.TemporaryDirectory() as folder:
                    headers = torch_sdk.fetch_headers(wheel.url, Path(folder), self._cache.reporter)
            pin = Pin(name, wheel.version, wheel.sha256, headers_sha256=headers)
            return Solution(need.specs, (pin,))


def _must_ask_nvcc(need: Need) -> bool:
    return isinstance(need, CompilersNeed) and need.cuda not in (None, *BUILD_TOOLKITS)
