"""Write cures into a package's entry in a matrix."""

import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ruamel.yaml import YAML

from wheelmill._base.errors import listing
from wheelmill._build.compile.cures import CUDA_SWITCH, LAST_RESORT, CurableError, Cure, distinct
from wheelmill._project.matrix import Matrix
from wheelmill._project.package import Package
from wheelmill._project.schema import PackageEntry

_GATHERED = {"CMAKE_ARGS", "setup-args"}  # each holds many flags
_TABLES = {"env", "config-settings"}
_SET_BY_CURES = {"env", "config_settings", "build_requires", "gcc", "kernels", "memory_per_job"}


def entry_that_cures(matrix: Matrix, error: CurableError) -> str:
    """The end of a message, for a build whose matrix and lock decide everything."""

    def marks(entry: PackageEntry | None) -> object:
        return entry and (entry.path, entry.source, entry.python, entry.torch, entry.patches)

    package, pairs = error.package, zip(matrix.spec.packages, written_entries(matrix), strict=True)
    written = next((each for entry, each in pairs if marks(entry) == marks(package.entry)), {})
    # A hint may change what the user set, but a switch that is set has had its turn.
    switches = {key: value for key, value in settings_of(package).items() if key in _TABLES}
    if not (cures := next_cures(error.cures, (), switches)):
        return ""
    text = matrix_text({"packages": [cured_entry(written, cures, matrix, package)]})
    causes = listing(dict.fromkeys(cure.cause for cure in cures), 8)
    return (
        f"\nhint: This entry should cure it, since {causes}. Then run `wheelmill lock`.\n\n{text}"
    )


def settings_of(package: Package) -> dict[str, Any]:
    """What its entry and its own [tool.wheelmill] say, of all that a cure may set."""
    declared = package.declared
    names = declared.model_fields_set & _SET_BY_CURES
    return {name.replace("_", "-"): getattr(declared, name) for name in names}


def matrix_text(data: Mapping[str, object], on_one_line: bool = False) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.width, yaml.representer.sort_base_mapping_type_on_output = 1000, False
    yaml.default_flow_style = on_one_line or None
    yaml.dump(json.loads(json.dumps(data, default=str)), text)
    return text.getvalue().rstrip()


def written_entries(matrix: Matrix) -> list[dict[str, Any]]:
    """Each package's, as it was written, but always as a table."""
    written = matrix.document.data.get("packages")
    listed = written if isinstance(written, list) else [written] * len(matrix.spec.packages)
    places = ({"path": e.path} if e.path else {"source": e.source} for e in matrix.spec.packages)
    return [a if isinstance(a, dict) else b for a, b in zip(listed, places, strict=True)]


def next_cures(cures: Iterable[Cure], tried: Sequence[Cure], said: Mapping[str, Any]) -> list[Cure]:
    """The first untried one of each choice, of those that overrule nothing that is `said`."""
    chosen: dict[object, Cure] = {}
    for cure in distinct(cures):
        is_tried = any(cure.settings == each.settings for each in tried)
        if not is_tried and not _overrules(cure.settings, said):
            chosen.setdefault(cure.choice or id(cure), cure)
    if len(chosen) > 1:
        chosen.pop(LAST_RESORT, None)
    return list(chosen.values())


def _overrules(settings: Mapping[str, Any], said: Mapping[str, Any]) -> bool:
    for option in re.findall(r"-D([\w-]+)=", str(settings)):
        if re.search(rf"(-D|cmake\.define\.){option}(?![\w-])", str(said)):
            return True
    for key in settings.keys() & said.keys() - _GATHERED:
        if key == "build-requires":
            is_against = bool(_names(settings[key]) & _names(said[key]))
        else:
            is_against = key not in _TABLES or _overrules(settings[key], said[key])
        if is_against:
            return True
    return False


def _names(requirements: str | Iterable[str]) -> set[str]:
    return {canonicalize_name(Requirement(text).name) for text in _as_list(requirements)}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def cured_entry(
    written: Mapping[str, Any], cures: Iterable[Cure], matrix: Matrix, package: Package
) -> dict[str, Any]:
    entry, cudas = dict(written), [str(cuda) for cuda in matrix.spec.cuda if cuda]
    said = settings_of(package)
    for cure in sorted(cures, key=lambda cure: cure.choice == CUDA_SWITCH):
        settings = _with_earlier_flags(cure.settings, said)
        if cure.choice == CUDA_SWITCH and len(cudas) < len(matrix.spec.cudas):
            settings = {"for-cuda": {", ".join(cudas): settings}}  # and not for the CPU wheel
        entry, said = _merged(entry, settings), _merged(said, settings)
    return entry


def _with_earlier_flags(settings: Mapping[str, Any], said: Mapping[str, Any]) -> dict[str, Any]:
    """An entry's value replaces the package's own, so it must hold the flags of both."""
    whole = dict(settings)
    for table in settings.keys() & _TABLES:
        whole[table] = dict(settings[table])
        for key in whole[table].keys() & said.get(table, {}).keys() & _GATHERED:
            old, new = said[table][key], whole[table][key]
            whole[table][key] = f"{old} {new}" if isinstance(new, str) else [*old, *new]
    return whole


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, new in above.items():
        if (old := below.get(key)) and isinstance(new, dict):
            new = _merged(old, new)
        elif old and isinstance(new, list) and key not in _GATHERED:
            new = [*_as_list(old), *new]
        merged[key] = new
    return merged
