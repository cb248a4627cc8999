"""gpu-coverage: every fatbin holds code for every promised GPU, and for no other."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from wheelmill._base.errors import listing
from wheelmill._gate.checks import device_code
from wheelmill._gate.declare import declaration, name_of
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if
from wheelmill._profile.coverage import Coverage
from wheelmill._profile.gpu_support import (
    Unit,
    grouped_units,
    kept_in_slice,
    own_gpus,
    own_units,
    triton_units,
)
from wheelmill._profile.profile import has_compiler_or_sources
from wheelmill._targets.gpus import Arch, Target, best_code, describe_gpu, format_targets, runs_on
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Facts, Image

_CHECK = "gpu-coverage"
_LAUNCH_FAILS = "fails with 'no kernel image is available for execution on the device'"
_NO_PROMISE = "no GPUs are promised, so files were only compared. Pass --gpus."
_IGNORED_LIST = (
    "The build ignored the GPU list: look for a fixed -gencode, -arch, "
    "CMAKE_CUDA_ARCHITECTURES or TORCH_CUDA_ARCH_LIST in the project, or for ready-made objects."
)


def check(facts: Facts, promise: Promise) -> Outcomes:
    groups = grouped_units(facts, promise.gpu_exceptions)
    units = [unit for group in groups for unit in group]
    triton = triton_units(facts, promise.gpu_exceptions)
    yield from device_code.check_misnamed(facts)
    yield from device_code.check_triton_kernels(facts, triton, promise)
    if triton and not units:
        yield from _broken_label(facts, triton) if promise.is_full_list else ()
        yield from device_code.check_stale_exceptions(facts, triton, promise)
        if promise.targets is None:
            yield Skipped(_CHECK, _NO_PROMISE)
        return
    if promise.has_kernels is False and all(unit.is_bundled or unit.is_loose for unit in units):
        yield Skipped(_CHECK, "the package is declared to have no kernels of its own.")
        return
    if promise.is_full_list:
        yield from _broken_label(facts, units)
    # A build compiles something, so not even a wheel of NVIDIA's libraries alone will do.
    is_bare = not own_units(facts, units) or (promise.is_build and all(u.is_nvidias for u in units))
    if is_bare and not triton:
        yield from _no_kernels(facts, units, promise)
    if not units:
        return
    if promise.targets is None:
        yield Skipped(_CHECK, _NO_PROMISE)
    absent = [gpu for gpu in promise.gpus if not any(unit.serves(gpu) for unit in units)]
    missing = _missing_gpus(groups, units, promise)
    sliced_from = facts.record.sliced_from if facts.record else ()
    for group in groups:
        yield from device_code.check_unknown(group, promise)
        yield from _gaps(group, missing, promise, absent)
        yield from _missing_forms(group, promise)
        if not group[0].is_bundled and not group[0].is_loose:
            yield from device_code.check_empty_kernels(group, promise)
            yield from _undeclared(group, promise, sliced_from) if promise.is_full_list else ()
    excused = [gpu for gpu in absent if not any(unit.is_meant_for(gpu) for unit in units)]
    if excused:
        message = (
            f"Exceptions leave no device code at all for {_gpus(excused)}, where every launch "
            f"{_LAUNCH_FAILS}. Compile for it, or take it out of the promise."
        )
        yield Finding("gpu-coverage/all-excused", "error", facts.name, message)
    held = {gpu: [image for u in units for image in u.images_for(gpu)] for gpu in promise.gpus}
    if hollow := [gpu for gpu, images in held.items() if images and all(map(_is_hollow, images))]:
        message = (
            f"The device code for {_gpus(hollow)} holds no kernel at all, so every launch there "
            "fails. Compile the sources for it, or take it out of the promise."
        )
        yield Finding("gpu-coverage/empty-code", "error", facts.name, message)
    yield from device_code.check_stale_exceptions(facts, [*units, *triton], promise)


def _is_hollow(image: Image) -> bool:
    return image.target.kind == "cubin" and not image.kernels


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
        yield Finding("gpu-coverage/label", "error", facts.name, message)


def _no_kernels(facts: Facts, nvidias: Sequence[Unit], promise: Promise) -> Outcomes:
    if not promise.targets and (promise.targets == () or not promise.cuda):
        return
    may_be_sound = nvidias or facts.unread or has_compiler_or_sources(facts)
    promised = format_targets(promise.targets) if promise.targets else "CUDA"
    besides = f" other than NVIDIA's {listing(u.library.path for u in nvidias)}" if nvidias else ""
    message = (
        f"{facts.name} promises {promised} but no library in it{besides} holds a kernel, so its "
        "GPU operators are missing. It was probably built for CPU only, as projects do when they "
        "see no GPU or no nvcc: look for its switch for CUDA. If it has no kernels of its own, set "
        "kernels = false under [tool.wheelmill]."
    )
    yield Finding(
        "gpu-coverage/no-kernels",
        error_if(promise.targets or not may_be_sound),
        facts.name,
        message,
    )


def _missing_gpus(
    groups: Sequence[Sequence[Unit]], units: Sequence[Unit], promise: Promise
) -> Mapping[int, list[Arch]]:
    """By each unit's id. With no promise, a file is held to the GPUs of its library's others."""
    missing = defaultdict(list)
    if promise.targets is not None:
        for unit, gpu in product(units, promise.gpus):
            if unit.is_meant_for(gpu) and not best_code(unit.fatbin.targets, gpu):
                missing[id(unit)].append(gpu)
        return missing
    of_wheel = own_gpus(unit for unit in units if not unit.is_bundled)
    of_library = {group[0].library.path: own_gpus(group) for group in groups}
    coverage = Coverage(units)
    for gpu in own_gpus(units):
        for unit in coverage.gaps(gpu):
            held_to = of_wheel if unit.is_loose else of_library[unit.library.path]
            if gpu in held_to and not best_code(unit.fatbin.targets, gpu):
                missing[id(unit)].append(gpu)
    return missing


def _gaps(
    units: Sequence[Unit],
    missing_of: Mapping[int, list[Arch]],
    promise: Promise,
    absent: Sequence[Arch],
) -> Outcomes:
    groups: dict[tuple[tuple[Arch, ...], frozenset[Target]], list[Unit]] = defaultdict(list)
    for unit in units:
        if id(unit) in missing_of and unit.fatbin.images:
            groups[tuple(missing_of[id(unit)]), unit.fatbin.targets].append(unit)
    for (missing, held), group in groups.items():
        if not set(missing) <= set(absent):
            advice = f"Compile it for {listing(missing, 12)} too. {declaration(group, units)}"
        elif promise.is_build and not group[0].is_loose:
            advice = _IGNORED_LIST
        else:
            advice = f"Compile it for {listing(missing, 12)} too, or promise less."
        message = (
            f"{_where(group, units)} has no code for {_gpus(missing)}: it holds {_codes(held)}."
            f"{_near_miss(held, missing)} On such a GPU a launch {_LAUNCH_FAILS}. {advice}"
        )
        yield Finding("gpu-coverage/gap", error_if(promise.targets), group[0].library.path, message)


def _near_miss(held: Iterable[Target], missing: Sequence[Arch]) -> str:
    for code in sorted(held, reverse=True):
        for gpu in missing:
            if code.arch.major == gpu.major and code.arch.minor < gpu.minor:
                if code.arch.suffix == "a":
                    return f" Code for sm_{code.arch.code} runs on {code.arch.plain} alone."
                return " A Tegra part shares no cubins with other GPUs."
    return ""


def _missing_forms(units: Sequence[Unit], promise: Promise) -> Outcomes:
    """A GPU that runs, but not by the promised kind of code."""
    path = units[0].library.path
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
        # Some loaders, such as OptiX, take nothing but PTX.
        yield Finding(
            "gpu-coverage/ptx-only",
            error_if(promise.is_build and not units[0].is_loose),
            path,
            message,
        )
    for promised in promise.targets or ():
        if promised.kind != "ptx" or units[0].is_bundled:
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
            yield Finding("gpu-coverage/no-ptx", "error", path, message)


def _undeclared(units: Sequence[Unit], promise: Promise, sliced_from: Sequence[Target]) -> Outcomes:
    compiled = {Target(target.arch.plain, target.kind) for target in sliced_from}
    extra: set[Target] = set()
    group = []
    for unit in units:
        declared = [*(promise.targets or ()), *(t for e in unit.exceptions for t in e.targets)]
        plain = {Target(target.arch.plain, target.kind) for target in declared}
        # The device linker's input is there whatever the list says, as with -dlto.
        held = {image.target for image in unit.fatbin.images if not image.is_relocatable}
        unasked = {t for t in held if Target(t.arch.plain, t.kind) not in plain}
        if not promise.is_build:
            unasked -= {best_code(unit.fatbin.targets, gpu) for gpu in promise.gpus}
        if compiled:
            # A slice keeps what the driver prefers, and a file with a gap stays whole.
            kept = kept_in_slice(unit.fatbin.targets, promise.targets or ()) or unit.fatbin.targets
            unasked -= {t for t in kept if Target(t.arch.plain, t.kind) in compiled}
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
        yield Finding(
            "gpu-coverage/extra-code", error_if(promise.is_build), group[0].library.path, message
        )


def _where(group: Sequence[Unit], units: Sequence[Unit]) -> str:
    path = group[0].library.path
    if group[0].is_loose or (len(group) == len(units) and not group[0].fatbin.source):
        return path
    names = listing(dict.fromkeys(map(name_of, group)), 3)
    return f"{path}, in {len(group)} of {len(units)} source files ({names}),"


def _gpus(gpus: Iterable[Arch]) -> str:
    return listing(map(describe_gpu, gpus), 12)


def _codes(targets: Iterable[Target]) -> str:
    names = (f"{'PTX ' * (t.kind == 'ptx')}sm_{t.arch.code}" for t in sorted(targets))
    return listing(names, 20)
