"""Pack the final wheel, with its planned version and tag, its torch pin and its record."""

from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from wheelmill._base.errors import StepError
from wheelmill._plan.variant import Variant
from wheelmill._targets.label import WheelName
from wheelmill._wheel.pack import read_info_file, repack
from wheelmill._wheel.requirements import names_torch


def stamp(
    wheel: Path,
    variant: Variant,
    torch: str | None,
    extra_files: Mapping[str, str],
    output: Path,
    replaced: Mapping[str, Path | None] | None = None,
) -> None:
    """`torch` is the one to pin, and `extra_files` go into .dist-info."""
    _check_version(wheel, variant)
    metadata, tags = (read_info_file(wheel, name) or b"" for name in ("METADATA", "WHEEL"))
    texts = {
        "METADATA": _with_version_and_pin(metadata.decode(), variant, torch),
        "WHEEL": _with_tag(tags.decode(), variant.tag),
        **extra_files,
    }
    stem = f"{variant.identity.file_stem}-{variant.full_version}"
    repack(wheel, output, stem, {name: text.encode() for name, text in texts.items()}, replaced)


def _check_version(wheel: Path, variant: Variant) -> None:
    made = WheelName.parse(wheel.name)
    if (made.name, made.release) != (variant.name, Version(variant.version)):
        raise StepError(
            f"{variant.sdist} built {wheel.name}. A wheel must have its sdist's name and public "
            "version: make the project's version independent of the build's time and machine."
        )


def _with_version_and_pin(metadata: str, variant: Variant, torch: str | None) -> str:
    head, _, body = metadata.replace("\r\n", "\n").partition("\n\n")
    lines = []
    for line in head.rstrip("\n").split("\n"):
        field, _, value = line.partition(":")
        if field == "Version":
            line = f"Version: {variant.full_version}"
        elif field == "Requires-Dist" and _is_replaced_by_pin(Requirement(value), variant, torch):
            continue
        lines.append(line)
    added = [*variant.package.declared.dependencies, *([f"torch=={torch}"] if torch else [])]
    lines += [f"Requires-Dist: {Requirement(text)}" for text in added]
    return "\n".join(lines) + "\n" + (f"\n{body}" if body else "")


def _is_replaced_by_pin(requirement: Requirement, variant: Variant, torch: str | None) -> bool:
    if not names_torch(requirement) or requirement.marker or not torch:
        return False
    if torch not in requirement.specifier:
        raise StepError(
            f"{variant.name} requires '{requirement}', which rules out the torch "
            f"{torch} that it was built with. Build with a torch that it allows."
        )
    return True


def _with_tag(text: str, tag: str) -> str:
    kept = [line for line in text.splitlines() if line and not line.startswith(("Tag:", "Build:"))]
    return "\n".join([*kept, f"Tag: {tag}"]) + "\n"
