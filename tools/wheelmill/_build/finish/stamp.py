"""Pack the final wheel, with its version, tag, torch pin, record and bill of materials."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from packaging.requirements import Requirement
from packaging.version import Version

from wheelmill._base.errors import InputError, StepError
from wheelmill._plan.variant import Variant
from wheelmill._targets.label import WheelName
from wheelmill._toolchain.lockfile import Pin
from wheelmill._wheel.pack import read_info_file, repack, with_fields
from wheelmill._wheel.readers.distribution import read_headers
from wheelmill._wheel.requirements import names_torch

SBOM_FILE = "sboms/wheelmill.cdx.json"  # PEP 770
# Static libraries that the link may take code from. The rest only runs during the build.
_LINKABLE = ("cuda-cudart-static", "nvidia-cuda-runtime", "libstdcxx-devel", "libgcc-devel")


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
    own = read_headers(metadata).get("requires-dist", [])
    required = [text for text in own if not _is_replaced_by_pin(Requirement(text), variant, torch)]
    added = [*variant.package.declared.dependencies, *([f"torch=={torch}"] if torch else [])]
    required += (str(Requirement(text)) for text in added)
    files = {
        "METADATA": with_fields(metadata, Version=[variant.full_version], Requires_Dist=required),
        "WHEEL": with_fields(tags, Tag=[variant.tag], Build=[]),
        **{name: text.encode() for name, text in extra_files.items()},
    }
    repack(wheel, output, variant.stem, files, replaced)


def _check_version(wheel: Path, variant: Variant) -> None:
    made = WheelName.parse(wheel.name)
    if (made.name, made.release) != (variant.name, Version(variant.version)):
        raise StepError(
            f"{variant.sdist} built {wheel.name}. A wheel must have its sdist's name and public "
            "version: make the project's version independent of the build's time and machine."
        )


def _is_replaced_by_pin(requirement: Requirement, variant: Variant, torch: str | None) -> bool:
    if not names_torch(requirement) or requirement.marker or not torch:
        return False
    if torch not in requirement.specifier:
        raise StepError(
            f"{variant.name} requires '{requirement}', which rules out the torch "
            f"{torch} that it was built with. Build with a torch that it allows."
        )
    return True


def render_sbom(variant: Variant, pins: Sequence[Pin]) -> str:
    components = {component["purl"]: component for component in map(_component, pins)}
    return _document(
        variant.distribution, variant.full_version, variant.wheel, list(components.values())
    )


def renamed_sbom(content: bytes, name: str, version: str, file: str) -> str:
    """The same components, for a wheel that was cut from the one that `content` describes."""
    try:
        return _document(name, version, file, json.loads(content)["components"])
    except (ValueError, LookupError, TypeError):
        message = f"The wheel's {SBOM_FILE} is damaged. Build the wheel again."
        raise InputError("damaged-file", message) from None


def _document(name: str, version: str, file: str, components: list[dict[str, object]]) -> str:
    """It has no time or serial number, which would differ between equal builds."""
    wheel = f"pkg:pypi/{name}@{quote(version)}?file_name={quote(file)}"
    linked = [component["purl"] for component in components if component["scope"] == "required"]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "wheelmill"}]},
            "component": {
                "type": "library",
                "bom-ref": wheel,
                "name": name,
                "version": version,
                "purl": wheel,
            },
        },
        "components": components,
        "dependencies": [{"ref": wheel, "dependsOn": linked}],
    }
    return json.dumps(document, indent=1) + "\n"


def _component(pin: Pin) -> dict[str, object]:
    purl = f"pkg:pypi/{pin.name}@{quote(pin.version)}"
    if pin.subdir:
        purl = f"pkg:conda/{pin.name}@{quote(pin.version)}?build={pin.build}&subdir={pin.subdir}"
    component: dict[str, object] = {
        "type": "library",
        "bom-ref": purl,
        "name": pin.name,
        "version": pin.version,
        "scope": "required" if pin.name.startswith(_LINKABLE) else "excluded",
        "purl": purl,
    }
    if " " not in pin.sha256:
        component["hashes"] = [{"alg": "SHA-256", "content": pin.sha256}]
    return component
