"""A CycloneDX bill of materials: what a wheel was built with, and what of that is inside it."""

import json
from collections.abc import Sequence
from urllib.parse import quote

from wheelmill._base.errors import InputError
from wheelmill._plan.variant import Variant
from wheelmill._toolchain.lockfile import Pin

SBOM_FILE = "sboms/wheelmill.cdx.json"  # PEP 770
# Static libraries that the link may take code from. The rest only runs during the build.
_LINKABLE = ("cuda-cudart-static", "nvidia-cuda-runtime", "libstdcxx-devel", "libgcc-devel")


def render_sbom(variant: Variant, pins: Sequence[Pin]) -> str:
    components = {component["purl"]: component for component in map(_component, pins)}
    return _document(variant.name, variant.full_version, variant.wheel, list(components.values()))


def renamed_sbom(content: bytes, name: str, version: str, file: str) -> str:
    """The same components, for a wheel that was cut from the one that `content` describes."""
    try:
        return _document(name, version, file, json.loads(content)["components"])
    except (ValueError, LookupError, TypeError):
        raise InputError(f"The wheel's {SBOM_FILE} is damaged. Build the wheel again.") from None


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
