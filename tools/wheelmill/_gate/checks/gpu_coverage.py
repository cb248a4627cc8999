"""gpu-coverage: every fatbin holds code for every promised GPU, and for no other."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.checks import empty_kernels, stale_exceptions
from wheelmill._gate.declare import declaration, name_of
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Promise
from wheelmill._support.gpu_support import Unit, own_gpus, units_of
from wheelmill._support.libraries import is_bundled, stem
from wheelmill._targets.gpus import Arch, Target, best_code, describe_gpu, runs_on
from wheelmill._targets.spelling import format_targets
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Facts, Library

_CHECK = "gpu-coverage"
_LAUNCH_FAILS = "fails with 'no kernel image is available for execution on the device'"
_IGNORED_LIST = (
    "The build ignored the GPU list: look for a fixed -gencode, -arch, "
    "CMAKE_CUDA_ARCHITECTURES or TORCH_CUDA_ARCH_LIST in the project, or for ready-made objects."
)


def check(facts: Facts, promise: Promise) -> Outcomes:
    by_library = [(lib, units_of(lib, promise.gpu_exceptions)) for lib in facts.libraries]
    units = [unit for _, library_units in by_library for unit in library_units]
    if promise.has_kernels is False and all(is_bundled(unit.library) for unit in units):
        yield Skipped(_CHECK, "the package is declared to have no kernels of its own.")
        return
    if promise.is_full_list:
        yield from _broken_label(facts, units)
    if not units:
        yield from _no_device_code(facts, promise)
        return
    if promise.targets is None:
        yield Skipped(_CHECK, "no GPUs are promised, so files were only compared. Pass --gpus.")
    absent = [gpu for gpu in promise.gpus if not any(unit.serves(gpu) for unit in units)]
    for library, library_units in by_library:
        yield from _unknown_entries(library, library_units, promise)
        yield from _gaps(library_units, promise, absent)
        yield from _missing_forms(library, library_units, promise)
        yield from empty_kernels.check(library, library_units, promise)
        if promise.is_full_list and not is_bundled(library):
            yield from _undeclared(library, library_units, promise)
    excused = [gpu for gpu in absent if not any(unit.is_meant_for(gpu) for unit in units)]
    if excused:
        message = (
            f"Exceptions leave no device code at all for {_gpus(excused)}, where every launch "
            f"{_LAUNCH_FAILS}. Compile for it, or take it out of the promise."
        )
        yield Finding(_CHECK, "error", facts.name, message)
    yield from stale_exceptions.check(facts, units, promise)


def _broken_label(facts: Facts, units: Sequence[Unit]) -> Outcomes:
    """Users choose by the name, whatever else the wheel was promised to hold."""
    lacking = facts.label.gpus_left_out_of({code for u in units for code in u.fatbin.targets})
    but = "it has no code for that"
    if not lacking and facts.record:
        lacking = facts.label.gpus_left_out_of(facts.record.targets)
        but = f"its record says {format_targets(facts.record.targets) or 'no GPUs'}"
    if lacking:
        message = (
            f"The label of {facts.name} names {_gpus(lacking)}, but {but}. Users pick a wheel by "
            "its name. Build it for that GPU, or give its group another name."
        )
        yield Finding(_CHECK, "error", facts.name, message)


def _no_device_code(facts: Facts, promise: Promise) -> Outcomes:
    if not promise.targets and (promise.targets == () or not promise.cuda):
        return
    compiles_later = facts.unread or any(path.endswith(".cu") for path in facts.files)
    compiles_later = compiles_later or any(
        stem(name) == "nvrtc" for library in facts.libraries for name in library.needed
    )
    promised = format_targets(promise.targets) if promise.targets else "CUDA"
    message = (
        f"{facts.name} promises {promised} but no library in it holds a kernel, so its GPU "
        "operators are missing. It was probably built for CPU only, as projects do when they see "
        "no GPU or no nvcc: look for its switch for CUDA. If it has no kernels of its own, set "
        "kernels = false under [tool.wheelmill]."
    )
    yield Finding(_CHECK, error_if(promise.targets or not compiles_later), facts.name, message)


def _unknown_entries(library: Library, units: Sequence[Unit], promise: Promise) -> Outcomes:
    unknown = [entry for unit in units for entry in unit.fatbin.unknown_entries]
    if unknown:
        message = (
            f"{library.path} holds device code that wheelmill cannot read: "
            f"{listing(dict.fromkeys(unknown))}. It counts for no GPU, and may fail to load. Build "
            "plain cubins or PTX (no --concat, and link LTO code), or upgrade wheelmill."
        )
        is_excused = is_bundled(library) or all(
            unit.exceptions for unit in units if unit.fatbin.unknown_entries
        )
        yield Finding(_CHECK, error_if(promise.targets and not is_excused), library.path, message)
        yield Skipped(_CHECK, f"{library.path} holds entries that could not be read.")


def _gaps(units: Sequence[Unit], promise: Promise, absent: Sequence[Arch]) -> Outcomes:
    """With no promise, each file is held to the GPUs that the library's other files have."""
    gpus = promise.gpus if promise.targets is not None else own_gpus(units)
    groups: dict[tuple[tuple[Arch, ...], frozenset[Target]], list[Unit]] = defaultdict(list)
    for unit in units:
        missing = tuple(gpu for gpu in gpus if unit.is_meant_for(gpu) and not unit.serves(gpu))
        if missing and unit.fatbin.images:
            groups[missing, unit.fatbin.targets].append(unit)
    for (missing, held), group in groups.items():
        if not set(missing) <= set(absent):
            advice = f"Compile it for {listing(missing, 12)} too. {declaration(group, units)}"
        elif promise.is_build:
            advice = _IGNORED_LIST
        else:
            advice = f"Compile it for {listing(missing, 12)} too, or promise less."
        message = (
            f"{_where(group, units)} has no code for {_gpus(missing)}: it holds {_codes(held)}."
            f"{_near_miss(held, missing)} On such a GPU a launch {_LAUNCH_FAILS}. {advice}"
        )
        yield Finding(_CHECK, error_if(promise.targets), group[0].library.path, message)


def _near_miss(held: Iterable[Target], missing: Sequence[Arch]) -> str:
    for code in sorted(held, reverse=True):
        for gpu in missing:
            if code.arch.major == gpu.major and code.arch.minor < gpu.minor:
                if code.arch.suffix == "a":
                    return f" Code for sm_{code.arch.code} runs on {code.arch.plain} alone."
                return " A Tegra part shares no cubins with other GPUs."
    return ""


def _missing_forms(library: Library, units: Sequence[Unit], promise: Promise) -> Outcomes:
    """A GPU that runs, but not by the promised kind of code."""
    cubin_gpus = gpus_named(target for target in promise.targets or () if target.kind == "cubin")
    by_ptx = [
        (gpu, unit)
        for gpu in cubin_gpus
        for unit in units
        if unit.is_meant_for(gpu) and unit.serves(gpu) and not unit.is_native_on(gpu)
    ]
    if by_ptx:
        gpus, group = sorted({gpu for gpu, _ in by_ptx}), {id(u): u for _, u in by_ptx}.values()
        message = (
            f"{_where(list(group), units)} reaches {_gpus(gpus)} only by PTX, so users wait while "
            f"the driver compiles it. Add a cubin for {listing(gpus, 12)}."
        )
        yield Finding(_CHECK, error_if(promise.is_build), library.path, message)
    for promised in promise.targets or ():
        if promised.kind != "ptx" or is_bundled(library):
            continue
        # A suffixed image reaches no later GPU, so it keeps only a suffixed promise.
        lacking = [
            unit
            for unit in units
            if unit.serves(promised.arch)
            and (not unit.exceptions or any(promised in e.targets for e in unit.exceptions))
            and not any(
                code.kind == "ptx"
                and code.arch.suffix in ("", promised.arch.suffix)
                and runs_on(code, promised.arch)
                for code in unit.fatbin.targets
            )
        ]
        if lacking:
            message = (
                f"{_where(lacking, units)} lacks the promised PTX for {promised.arch}, so on later "
                f"GPUs a launch {_LAUNCH_FAILS}. Compile for {promised.arch}+PTX."
            )
            yield Finding(_CHECK, "error", library.path, message)


def _undeclared(library: Library, units: Sequence[Unit], promise: Promise) -> Outcomes:
    extra: set[Target] = set()
    group = []
    for unit in units:
        declared = [*(promise.targets or ()), *(t for e in unit.exceptions for t in e.targets)]
        plain = {Target(target.arch.plain, target.kind) for target in declared}
        unasked = {t for t in unit.fatbin.targets if Target(t.arch.plain, t.kind) not in plain}
        if not promise.is_build:
            unasked -= {best_code(unit.fatbin.targets, gpu) for gpu in promise.gpus}
        if unasked:
            extra |= unasked
            group.append(unit)
    if extra:
        advice = _IGNORED_LIST if promise.is_build else "Promise those GPUs, or drop the code."
        message = (
            f"{_where(group, units)} holds {_codes(extra)}, which the promise "
            f"({format_targets(promise.targets or ()) or 'no GPUs'}) does not name, so users "
            f"download code that nobody vouches for. {advice}"
        )
        yield Finding(_CHECK, error_if(promise.is_build), library.path, message)


def _where(group: Sequence[Unit], units: Sequence[Unit]) -> str:
    path = group[0].library.path
    if len(group) == len(units) and not group[0].fatbin.source:
        return path
    names = listing(dict.fromkeys(map(name_of, group)), 3)
    return f"{path}, in {len(group)} of {len(units)} source files ({names}),"


def _gpus(gpus: Iterable[Arch]) -> str:
    return listing(map(describe_gpu, gpus), 12)


def _codes(targets: Iterable[Target]) -> str:
    names = (f"{'PTX ' * (t.kind == 'ptx')}sm_{t.arch.code}" for t in sorted(targets))
    return listing(names, 20)
