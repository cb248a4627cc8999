"""Part of gpu-coverage: fatbin entries that cannot be read, or that belie their header."""

from collections.abc import Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Promise
from wheelmill._profile.gpu_support import Unit
from wheelmill._wheel.facts import Facts, Library, LooseCode

_CHECK = "gpu-coverage"


def check_unknown(units: Sequence[Unit], promise: Promise) -> Outcomes:
    path = units[0].library.path
    unknown = [entry for unit in units for entry in unit.fatbin.unknown_entries]
    if unknown:
        message = (
            f"{path} holds device code that wheelmill cannot read: "
            f"{listing(dict.fromkeys(unknown))}. It counts for no GPU, and may fail to load. Build "
            "plain cubins or PTX (no --concat, and link LTO code), or upgrade wheelmill."
        )
        # A loose file of LTO IR is meant for a linker that the package runs.
        is_excused = all(
            unit.exceptions or unit.is_bundled or unit.is_loose
            for unit in units
            if unit.fatbin.unknown_entries
        )
        yield Finding(_CHECK, error_if(promise.targets and not is_excused), path, message)
        yield Skipped(_CHECK, f"{path} holds entries that could not be read.")


def check_misnamed(facts: Facts) -> Outcomes:
    files: list[Library | LooseCode] = [*facts.libraries, *facts.loose_code]
    for file in files:
        pairs = dict.fromkeys(
            f"code for sm_{image.stated_target.arch.code} under a header for {image.arch_name}"
            for fatbin in file.fatbins
            for image in fatbin.images
            if image.stated_target
        )
        if pairs:
            message = (
                f"{file.path} holds {listing(pairs)}. The driver picks an entry by its header, so "
                "a GPU gets code that was made for another, and loading it can fail with 'device "
                "kernel image is invalid'. Compile it again, and check whatever packs or edits its "
                "fatbins."
            )
            yield Finding(_CHECK, "error", file.path, message)
