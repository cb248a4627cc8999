"""Examine installed packages: import them, read their files, and find why each fails."""

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wheelmill._advice.diagnosis import diagnose_gpus, diagnose_torch
from wheelmill._advice.machine import Machine, Remark
from wheelmill._base.environment import redacted
from wheelmill._base.errors import InputError
from wheelmill._doctor.by_files import diagnose_facts, with_sources_doubted
from wheelmill._doctor.causes import (
    MISSING_LIBRARY,
    OLD_NUMPY,
    UNDEFINED_SYMBOL,
    Failure,
    cause_of,
    last_match,
    paths_in,
)
from wheelmill._doctor.conflicts import as_cause, find_damage
from wheelmill._doctor.environment import Environment
from wheelmill._doctor.importing import SECONDS_TO_IMPORT, Attempt, Importer, Variables
from wheelmill._doctor.latent import latent_faults
from wheelmill._doctor.mending import Fault, Mend, Mender
from wheelmill._doctor.package import Package, family_of
from wheelmill._profile.profile import Profile
from wheelmill._targets.gpus import Target, format_targets
from wheelmill._targets.libraries import (
    comes_with_torch,
    cuda_major_of,
    is_driver,
    is_torch,
)
from wheelmill._wheel.readers.members import printable

_ERROR_LINE = re.compile(r"^(?:[\w.]+(?:Error|Exception|Exit)\b|Python (?:ended|crashed)).*", re.M)
# A package may decide by itself to go on without its compiled code, and only say so.
_COMPLAINT = re.compile(
    r"(?i)^(?=.*\b(cuda|gpu|extensions?|kernels?)\b)"
    r".*\b(not|no|cannot|can't|without|skipping|failed)\b"
)
_LONGEST_ERROR = 400
_BY_PART = "imports, but its compiled code does not load"


def last_words(text: str) -> str:
    lines = _ERROR_LINE.findall(text) or text.strip().splitlines() or [""]
    line = lines[-1]
    if re.fullmatch(r"\S+:\s*", line):  # its message starts on a later line
        line = " ".join(text[text.rindex(line) :].split())
    return printable(line.strip()[:_LONGEST_ERROR])


class Examination:
    """Without an importer, it goes by the files alone."""

    def __init__(
        self, environment: Environment, machine: Machine, importer: Importer | None
    ) -> None:
        self.environment, self.machine, self._importer = environment, machine, importer
        self.mender = Mender(environment, machine, may_search=importer is not None)
        self._attempts: dict[Package, Future[Attempt]] = {}
        self._asked: dict[Package, tuple[list[str], list[Path]]] = {}
        self._import_faults: dict[Package, Fault | None] = {}

    def begin(self, targets: Mapping[Package, Sequence[str]]) -> None:
        """`targets` has the modules and libraries that were named, beyond the usual ones."""
        for package, parts in targets.items():
            libraries = [package.root / part for part in parts if part in package.files]
            modules = [part for part in parts if part not in package.files]
            self._asked[package] = [*package.modules, *modules], libraries
            self._start(package)
        environment = self.environment
        nvidias = (package for package in environment.packages.values() if package.is_nvidias)
        watched = dict.fromkeys([*targets, *environment.gpu_packages, *nvidias])
        self.damage = find_damage(list(watched), self.mender)
        # These are read while the imports run.
        for package in (package for package in targets if not package.is_too_large):
            with suppress(InputError):
                _ = package.facts

    def _start(self, package: Package) -> Future[Attempt] | None:
        if self._importer and package not in self._attempts:
            modules, libraries = self._asked.setdefault(package, (package.modules, []))
            self._attempts[package] = self._importer.start(modules, libraries)
        return self._attempts.get(package)

    def findings(self, package: Package) -> tuple[list[Fault], list[Remark]]:
        """A fault that stops the import comes alone, since its mend may change all the rest."""
        attempt = started.result() if (started := self._start(package)) else None
        damage = [each.fault for each in self.damage if each.is_sure and package in each.packages]
        if fault := self._import_fault(package):
            if fault.status != "warning" or not self._importer:
                return [fault], []
            # It only wants torch to be imported first.
            modules, libraries = self._asked[package]
            attempt = self._importer.attempt(["torch", *modules], libraries)
            damage.append(fault)
        if any(fault.status == "fails" for fault in damage):
            return damage, []
        try:
            remarks = list(self._on_import(package, attempt))
            faults = [*damage, *latent_faults(package, attempt, self.mender)]
            if not any(fault.status != "warning" for fault in faults):
                remarks += self._on_gpus(package) if attempt else self._by_files(package)
        except InputError as error:
            mend = self.mender.reinstall(package, is_changed=True)
            cause = str(error).partition(": ")[2].removesuffix(" Download or build it again.")
            return [Fault(package.name, "fails", f"{package} is damaged: {cause}", (mend,))], []
        return [*faults, *self._faults_among(package, remarks)], remarks

    def _import_fault(self, package: Package) -> Fault | None:
        if package not in self._import_faults:
            self._import_faults[package] = None  # packages may import one another
            if started := self._start(package):
                self._import_faults[package] = self._why_not(package, started.result())
        return self._import_faults[package]

    def _why_not(self, package: Package, attempt: Attempt) -> Fault | None:
        refused = self._refused(package, attempt)
        if not attempt.error and not refused:
            return None
        for path in reversed(paths_in(attempt.error)):
            other = self.environment.owner_of(path)
            if other and other is not package and other.is_for_gpu:
                fault = self._import_fault(other)
                if fault and fault.status == "fails":
                    return fault
        raised = (path for path, why in attempt.refused.items() if why in attempt.error)
        texts = [(attempt.error, next(raised, None))] * bool(attempt.error)
        for text, library in [*texts, *((attempt.refused[path], path) for path in refused)]:
            failure = self._failure(package, text, library, is_raised=bool(attempt.error))
            if fault := self.explain(failure):
                is_partly = fault.status == "fails" and not attempt.error
                return replace(fault, status="partly") if is_partly else fault
        effect = "does not import" if attempt.error else _BY_PART
        error = last_words(attempt.refused[refused[0]] if refused else attempt.error)
        message = f"{package} {effect}, and doctor does not know the cause of its error."
        return Fault(package.name, "fails" if attempt.error else "partly", message, (), error)

    def _refused(self, package: Package, attempt: Attempt) -> list[str]:
        """The libraries that failed and that it needs, where it went on without another."""
        served = {family_of(path) for path in package.libraries_among(attempt.loaded)}
        has_driver = self.environment.is_on_search_path("libcuda.so.1")
        found = []
        for path, why in attempt.refused.items():
            own = self.environment.relative(path)
            if own not in package.libraries or family_of(own) in served or package.key == "torch":
                continue
            missing = last_match(MISSING_LIBRARY, why)
            if missing and is_driver(missing[1]) and not has_driver:
                continue
            is_of_torch = any(map(is_torch, package.needs_of(own)))
            is_for_an_extra = missing and not comes_with_torch(missing[1])
            if (is_of_torch and not is_for_an_extra) or family_of(own) == package.main_family:
                found.append(path)
        return found

    def _failure(self, package: Package, text: str, path: str | None, is_raised: bool) -> Failure:
        importer, (modules, libraries) = self._importer, self._asked[package]
        assert importer

        def is_cured(variables: Variables, first: Sequence[str]) -> bool:
            again = importer.attempt([*first, *modules], libraries, variables)
            return not (again.error or again.is_late or self._refused(package, again))

        library = Path(path) if path and self.environment.owner_of(path) else None
        failure = Failure(package, text, self.environment, library, is_cured, importer.variables)
        return failure if is_raised else replace(failure, effect=_BY_PART)

    def explain(self, failure: Failure) -> Fault | None:
        environment = self.environment
        # The library may be one that another package loads only on request.
        owner = environment.owner_of(failure.library.path) if failure.library else None
        if owner and owner is not failure.package and not owner.is_too_large:
            failure = replace(failure, package=owner, effect="cannot load its compiled code")
        concerned = {failure.package, *map(environment.owner_of, paths_in(failure.text))}
        damaged = (
            each
            for each in self.damage
            if each.touches(failure.words if each.is_sure else failure.text)
            or (each.fault.status == "fails" and each.is_sure and failure.package in each.packages)
            or (each.packages[0] in concerned and "SIGBUS" in failure.text)
        )
        fault = next(map(as_cause, damaged), None) or cause_of(failure, self.mender)
        return replace(fault, error=last_words(failure.text)) if fault else None

    def explain_pasted(self, failure: Failure) -> Fault | None:
        """None where it has been mended since."""
        package, started = failure.package, self._start(failure.package)
        loaded = [Path(path).name for path in started.result().loaded] if started else []
        if failure.missing and any(name.startswith(failure.missing) for name in loaded):
            return None
        if symbols := UNDEFINED_SYMBOL.findall(failure.text):
            own = (self.environment.tables_of(package.root / path) for path in package.libraries)
            if not any(library and symbols[-1] in library.imports for library in own):
                return None
        is_of_import = OLD_NUMPY.search(failure.text) and started
        return None if is_of_import else self.explain(failure)

    def _on_import(self, package: Package, attempt: Attempt | None) -> Iterator[Remark]:
        if not attempt:
            return
        if attempt.is_late:
            message = f"Its import was stopped after {SECONDS_TO_IMPORT} s."
            yield Remark("import", "unknown", message)
        elif attempt.origins or self._asked[package][1]:
            yield Remark("import", "ok", "It imports.")
        elif not package.is_nvidias:
            yield Remark("import", "unknown", "It has no module to import.")
        if said := next(filter(_COMPLAINT.search, attempt.output.splitlines()), None):
            yield Remark("import", "unknown", f"Its import printed: {redacted(last_words(said))}")
        majors = sorted({cuda_major_of(Path(path).name) or 0 for path in attempt.loaded} - {0})
        if len(majors) > 1:
            versions = " and ".join(map(str, majors))
            yield Remark("import", "warning", f"It loads the libraries of both CUDA {versions}.")

    def _on_gpus(self, package: Package) -> Iterator[Remark]:
        if package.key == "torch":
            yield from diagnose_torch(self.machine)
            torch = self.machine.torch
            if torch and torch.code and not self.machine.devices:
                yield _lists(torch.code)
            return
        if package.is_nvidias:
            return
        profile = Profile.of(package.facts)
        if profile.code and not self.machine.devices and not profile.compiles_at_run_time:
            yield _lists(profile.code)
        else:
            remarks = list(diagnose_gpus(profile, self.machine))
            yield from with_sources_doubted(remarks, package.facts, profile)

    def _by_files(self, package: Package) -> list[Remark]:
        if package.is_too_large:
            unread = Remark("import", "unknown", "It was not imported, and is too large to read.")
            return [unread, *self._on_gpus(package)]
        remarks = diagnose_facts(package.facts_in(self.environment.sites), self.machine)
        kept = (
            each for each in remarks if each.code or each.topic not in ("gpu", "driver", "torch")
        )
        return [*kept, *self._on_gpus(package)]

    def _faults_among(self, package: Package, remarks: Sequence[Remark]) -> Iterator[Fault]:
        for remark in [each for each in remarks if each.status in ("fails", "partly")][:1]:
            effect = "will not run" if remark.status == "fails" else "will run only in part"
            if remark.topic in ("gpu", "driver") and remark.status == "fails":
                effect = "cannot run its kernels here"
            message, mends = f"{package} {effect}. {remark.message}", tuple[Mend, ...]()
            if package.key == "torch":
                message = remark.message.partition(". ")[0].removesuffix(".") + "."
                mends = self.mender.torch_for_gpu()
            elif remark.topic == "gpu":
                mends = self.mender.for_this_gpu(package, Profile.of(package.facts))
            elif remark.topic == "driver":
                mends = (Mend("Update NVIDIA's driver, or take its build for an older CUDA"),)
            yield Fault(package.name, remark.status, message, mends, topic=remark.topic)


def _lists(code: Sequence[Target]) -> Remark:
    return Remark("gpu", "unknown", f"Its code is for {format_targets(code, ', ')}.")
