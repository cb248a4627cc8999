"""A CycloneDX bill of materials: what a wheel was built with, and what of that is inside it."""

import json
from collections.abc import Sequence
from urllib.parse import quote

from wheelmill._plan.variant import Variant
from wheelmill._toolchain.lockfile import Pin

SBOM_FILE = "sboms/wheelmill.cdx.json"  # PEP 770
# Static libraries that the link may take code from. The rest only runs during the build.
_LINKABLE = ("cuda-cudart-static", "nvidia-cuda-runtime", "libstdcxx-devel", "libgcc-devel")


def render_sbom(variant: Variant, pins: Sequence[Pin]) -> str:
    """It has no time or serial number, which would differ between equal builds."""
    release = f"pkg:pypi/{variant.name}@{quote(variant.full_version)}"
    wheel = f"{release}?file_name={quote(variant.wheel)}"
    components = {component["purl"]: component for component in map(_component, pins)}
    linked = [purl for purl, component in components.items() if component["scope"] == "required"]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "wheelmill"}]},
            "component": {
                "type": "library",
                "bom-ref": wheel,
                "name": variant.name,
                "version": variant.full_version,
                "purl": wheel,
            },
        },
        "components": list(components.values()),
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
