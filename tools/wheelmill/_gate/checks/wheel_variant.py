"""variant: a wheel variant is well formed, and is offered only to machines that can run it."""

from wheelmill._base.errors import listing
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if
from wheelmill._profile.profile import Profile
from wheelmill._profile.variant_fit import (
    driver_needed,
    first_cuda_with,
    offered_gpus,
    unserved_gpus,
)
from wheelmill._targets.gpus import TEGRA, describe_gpu
from wheelmill._targets.toolkits import KNOWN_GPUS, driver_for_ptx
from wheelmill._targets.wheel_variants import VARIANT_FILE, Properties, values_matching
from wheelmill._wheel.facts import Facts

_CHECK = "variant"


def check(facts: Facts, promise: Promise) -> Outcomes:
    if not (distribution := facts.distribution):
        return
    path, stated = f"{distribution.dist_info}/{VARIANT_FILE}", distribution.stated_variant
    fault = None
    if distribution.variant_fault:
        fault = f"{path} is not valid: {distribution.variant_fault}"
    elif distribution.variant != stated:
        named = f"the variant '{distribution.variant}'" if distribution.variant else "no variant"
        said = f"says '{stated}'" if stated else "is missing"
        fault = f"The name {facts.name} gives {named}, but {path} {said}"
    if fault:
        message = (
            f"{fault}. Installers refuse the wheel, or take it without matching the machine. "
            "Make it again, with one label in both places: renaming is not enough."
        )
        yield Finding("variant/invalid", "error", path, message)
    if not (properties := distribution.variant_properties):
        return
    if unknown := properties.unknown_features:
        yield Skipped(_CHECK, f"nothing is known of {listing(unknown)}.")
    if not properties.gpu_values and not properties.oldest_cuda:
        return
    profile = Profile.of(facts, promise.gpu_exceptions)
    if profile.compiles_at_run_time or (promise.has_kernels is False and not profile.code):
        yield Skipped(_CHECK, "its files do not tell which GPUs and drivers it supports.")
        return
    yield from _gpus(path, properties, profile)
    yield from _driver(path, properties, profile)


def _gpus(path: str, properties: Properties, profile: Profile) -> Outcomes:
    if properties.gpu_values and (unserved := unserved_gpus(properties, profile)):
        message = (
            f"{path} offers the wheel to {listing(map(describe_gpu, unserved), 12)}, where some or "
            "all of its kernels have no code, so an installer picks a wheel that fails. A value "
            "such as 100_real matches each later GPU of its generation too. Compile for those "
            "GPUs, or drop the values that match them."
        )
        # No value can leave a Tegra part out, and few wheels for Arm are meant for one.
        yield Finding("variant/gpus", error_if(not TEGRA.issuperset(unserved)), path, message)
    gpus = {*KNOWN_GPUS, *(target.arch.plain for target in profile.code)}
    matched = {value for gpu in gpus for value in values_matching(gpu)}
    if idle := [value for value in properties.gpu_values if value not in matched]:
        message = (
            f"{path} lists {listing(idle)}, which no known GPU matches, so nobody gets the wheel "
            "by that. Write values like 90_real."
        )
        yield Finding("variant/unknown-gpu", "warning", path, message)


def _driver(path: str, properties: Properties, profile: Profile) -> Outcomes:
    # With no GPU named, those that only its PTX reaches are not what the wheel is for.
    gpus = offered_gpus(properties, profile)
    if not properties.gpu_values:
        gpus = [gpu for gpu in gpus if profile.support(gpu).level == "native"]
    floor, needed = properties.oldest_cuda, driver_needed(profile, gpus)
    if floor and driver_for_ptx(floor) < needed:
        message = (
            f"{path} offers the wheel to drivers from CUDA {floor} on, but its code needs driver "
            f"{needed}, so an installer picks a wheel that fails. Raise the lower bound to "
            f"{first_cuda_with(needed)}."
        )
        yield Finding("variant/driver", "error", path, message)
