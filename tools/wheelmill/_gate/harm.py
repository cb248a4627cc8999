"""An error means that some user is hurt, and that depends on whether they load the file."""

from collections.abc import Mapping
from dataclasses import replace

from wheelmill._gate.finding import Finding
from wheelmill._gate.promise import Promise
from wheelmill._loader.entries import Reach

# How surely a library must be loaded for a check's error to stand.
_HURTS_FROM = {
    "driver-link": Reach.LIKELY,  # whoever asks for GPU code later has a driver
    "rpath": Reach.POSSIBLE,
    "exec-stack": Reach.ON_REQUEST,
    "platform-tag": Reach.ON_REQUEST,
    "python-abi": Reach.ON_REQUEST,
    "torch-abi": Reach.ON_REQUEST,
    "cuda-label": Reach.ON_REQUEST,
    "loading": Reach.LIKELY,
}


def weighed(finding: Finding, reach_of: Mapping[str, Reach], promise: Promise) -> Finding:
    if (reach := reach_of.get(finding.path)) is not None:
        if finding.is_on_import_path:
            reach = max(reach, Reach.LIKELY)
        is_on_path = reach >= Reach.LIKELY
        stops_import = finding.stops_import and is_on_path
        finding = replace(finding, is_on_import_path=is_on_path, stops_import=stops_import)
        is_spared = reach < _HURTS_FROM.get(finding.check, Reach.NEVER) and not promise.is_build
        if is_spared and finding.severity == "error":
            does = "can do without" if reach == Reach.POSSIBLE else "does not load"
            message = f"Only a warning, as importing the package {does} it: {finding.message}"
            finding = replace(finding, severity="warning", message=message)
    return replace(finding, stops_import=finding.stops_import and finding.severity == "error")
