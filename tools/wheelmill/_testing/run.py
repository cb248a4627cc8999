"""One run of `test`: each wheel with each of its pairs, and the evidence saved beside it."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from wheelmill._base.calls import Result
from wheelmill._base.errors import InputError, listing, suggest
from wheelmill._plan.pairs import Pair, pairs_for_wheel
from wheelmill._plan.plan import Plan
from wheelmill._project.package import Package
from wheelmill._project.pyproject import SuiteDeclarations
from wheelmill._project.schema import DEFAULT_GLIBC
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import detect_devices
from wheelmill._targets.platform import Platform
from wheelmill._targets.toolkits import why_no_cross_toolchain
from wheelmill._targets.versions import pythons_in
from wheelmill._testing.sandbox import Base, Sandbox, current_base, prepare_base
from wheelmill._testing.torch_choice import NoTorchError
from wheelmill._testing.trial import Trial
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.toolchain import Toolchain
from wheelmill._wheel.evidence import DistFile, Evidence, load_evidence, path_of, save_evidence


@dataclass(frozen=True)
class Trials(Result):
    ok: bool  # nothing failed, and something ran on a GPU if that was required
    results: tuple[Evidence, ...]  # two for each wheel and pair: its import, and its run on a GPU
    inspected: Mapping[str, str | None]  # by each wheel's name, how it fared at the gate
    warnings: tuple[str, ...]  # on earlier failures that still stand


@dataclass(frozen=True)
class Tester:
    toolbox: Toolbox
    plan: Plan | None
    cpu_suite: bool
    asked: SuiteDeclarations

    def summed_up(self, trials: Sequence[Trial], require_gpu: bool) -> Trials:
        for trial in trials:
            for remark in trial.remarks:
                self.toolbox.reporter.note(f"{trial}: {remark}.")
        results = tuple(result for trial in trials for result in (trial.imported, trial.gpu))
        lacks_gpu = require_gpu and not any(trial.gpu.outcome == "passed" for trial in trials)
        is_ok = not lacks_gpu and not any(result.outcome == "failed" for result in results)
        inspected = {trial.wheel.name: trial.wheel.outcome_at("inspected") for trial in trials}
        return Trials(is_ok, results, inspected, tuple(standing_failures(trials)))

    def with_pairs(self, wheels: Sequence[DistFile], torch: str | None) -> list[Trial]:
        """`torch` keeps only the pairs that have it."""
        spec, host = self.plan.matrix.spec if self.plan else None, Platform.host()
        # With no pairs listed, the running Python tests, which no lock can foresee.
        self.toolbox.pins.is_strict = bool(spec and spec.tests)
        cases = [(wheel, pair) for wheel in wheels for pair in pairs_for_wheel(spec, wheel, host)]
        if torch:
            offered = dict.fromkeys(pair.torch for _, pair in cases if pair.torch)
            if torch not in offered:
                hint = suggest(torch, offered) if offered else "None of them needs a torch."
                raise InputError("unknown-name", f"No wheel is tested with torch {torch}. {hint}")
            cases = [(wheel, pair) for wheel, pair in cases if pair.torch == torch]
        trials = [self.trial(*case) for case in sorted(cases, key=lambda case: str(case[1]))]
        return trials if torch else [*trials, *self._beside_their_own_cuda(trials)]

    def _beside_their_own_cuda(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        """One more for each wheel whose pairs all had a torch of another CUDA, or lacked one."""
        served = {trial.wheel.path for trial in trials if not trial.lacks_its_torch}
        for trial in trials:
            wheel, pair = trial.wheel, trial.pair
            is_native = Platform.host().runs_wheels_for(wheel.platform)
            if wheel.path not in served and pair and pair.torch and is_native:
                served.add(wheel.path)
                yield self.trial(wheel, Pair(pair.python))

    def trial(self, wheel: DistFile, pair: Pair | None) -> Trial:
        package = self._package_of(wheel)
        trial, cache = Trial(wheel, package, pair, self.asked), self.toolbox.cache
        with cache.in_use(), tempfile.TemporaryDirectory(prefix="wheelmill-test-") as folder:
            try:
                base = self._base(wheel, package, pair)
            except NoTorchError as error:
                base, trial.lacks_its_torch = None, True
                trial.skip(str(error))
            if base and (reason := _why_wrong_python(wheel, pair, base)):
                trial.skip(reason)
            elif base:
                trial.pair = pair = base.pair
                name = f"{pair.python}-{pair.torch}" if pair else "current"
                log = cache.new_log(f"test-{wheel.path.stem}-{name}")
                with self.toolbox.reporter.step(f"Test {trial}") as progress:
                    sandbox = Sandbox(Path(folder), base, wheel, log, progress)
                    trial.remarks += self._on_siblings(wheel, sandbox.siblings)
                    devices = detect_devices()
                    if not devices and (stub := self._driver_stub(wheel, package, base)):
                        sandbox.use_driver_stub(stub)
                        trial.remarks.append("the driver's stub stood in for the driver")
                    trial.run(sandbox, devices, self.cpu_suite)
        for result in (trial.imported, trial.gpu):
            save_evidence(wheel.path.parent, result)
        return trial

    def _package_of(self, wheel: DistFile) -> Package | None:
        """With the settings of the wheel's own CUDA version, which may name other tests."""
        label, variants = wheel.record.label, self.plan.variants if self.plan else ()
        named = [each for each in variants if each.distribution == wheel.distribution.name]
        kind = (label.cuda, label.is_for_cpu)
        alike = [each for each in named if (each.label.cuda, each.label.is_for_cpu) == kind]
        return next((each.package for each in (*alike, *named)), None)

    def _on_siblings(self, wheel: DistFile, siblings: Sequence[DistFile]) -> Iterator[str]:
        if siblings:
            yield f"it was installed with {listing([sibling.name for sibling in siblings])}"
        planned = self.plan.packages.keys() if self.plan else set()
        required = {canonicalize_name(r.name) for r in wheel.distribution.requirements.required}
        for name in sorted(required & planned - {each.distribution.name for each in siblings}):
            yield (
                f"no wheel of {name} that fits lies beside it, so that is sought among published "
                "ones. Build it, to test the two together"
            )

    def _driver_stub(self, wheel: DistFile, package: Package | None, base: Base) -> Path | None:
        """For a wheel that is declared to link the driver. The current torch installs nothing."""
        record, host = wheel.record, Platform.host()
        if not (record.driver_waiver and record.cuda and base.pair and host.is_linux):
            return None
        if base.emulator:
            return None
        return self._toolchain(record.cuda, host, package).driver_stub

    def _toolchain(self, cuda: Cuda, platform: Platform, package: Package | None) -> Toolchain:
        glibc = self.plan.matrix.spec.glibc if self.plan else DEFAULT_GLIBC
        return self.toolbox.toolchain(cuda, platform, glibc, package.declared if package else None)

    def _base(self, wheel: DistFile, package: Package | None, pair: Pair | None) -> Base | None:
        """None for a wheel that this machine can neither run nor emulate."""
        host, platform, cuda = Platform.host(), wheel.platform, wheel.record.cuda
        spec = self.plan.matrix.spec if self.plan else None
        if host.runs_wheels_for(platform):
            return prepare_base(pair, host, wheel, spec, self.toolbox) if pair else current_base()
        programs = (f"qemu-{platform.cpu}-static", f"qemu-{platform.cpu}")
        emulator = next(filter(None, map(shutil.which, programs)), None)
        if not (pair and emulator and cuda) or why_no_cross_toolchain(cuda, host, platform):
            return None
        # The cross toolchain holds the target's glibc and C++ runtime.
        tools = self._toolchain(cuda, platform, package)
        libraries = f"LD_LIBRARY_PATH={tools.library_folders[0]}"
        command = (emulator, "-L", str(tools.sysroot), "-E", libraries)
        return replace(prepare_base(pair, platform, wheel, spec, self.toolbox), emulator=command)


def _why_wrong_python(wheel: DistFile, asked: Pair | None, base: Base) -> str | None:
    if not (asked and base.pair) or base.pair.python == asked.python:
        return None
    if base.pair.python in pythons_in(wheel.distribution.requirements.pythons):
        return None
    return f"Python {asked.python} is not installed, and the wheel is not for {base.pair.python}"


def standing_failures(trials: Sequence[Trial]) -> Iterator[str]:
    """A sentence on each earlier failure that these trials, which passed, did not clear."""
    by_wheel: dict[Path, list[Trial]] = {}
    for trial in trials:
        by_wheel.setdefault(trial.wheel.path, []).append(trial)
    for path, own in by_wheel.items():
        results = [result for trial in own for result in (trial.imported, trial.gpu)]
        if any(result.outcome == "failed" for result in results):
            continue
        for old in load_evidence(path.parent, own[0].wheel.sha256):
            if old.outcome == "failed":
                omissions = next((r.omissions(old) for r in results if r.repeats(old)), None)
                cause = f"left out {listing(omissions)}" if omissions else "did not repeat it"
                yield (
                    f"{path.name} failed an earlier test{old.place}, which stands: this one "
                    f"{cause}. Pass that test, or if it was a mistake, delete "
                    f"{path_of(path.parent, old)}."
                )
