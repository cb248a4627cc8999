"""EXPERIMENTAL: wheel variants, as PEP 825 and PEP 850 draft them and as uv's preview reads them.

Both PEPs may still change. All that wheelmill knows of their format, and of how NVIDIA's provider
matches a machine, is in this file.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch

VARIANT_FILE = "variant.json"  # in a wheel's .dist-info
INDEX_FILE_SUFFIX = "-variants.json"  # after NAME-VERSION, on the project's page
UV_FLAGS = "--preview-features wheel-variants"
NULL_LABEL = "null"
# Each version that the provider can report of a driver, oldest first.
DRIVER_CUDAS = tuple(Cuda(major, minor) for major in range(11, 16) for minor in range(21))

_NAMESPACE = "nvidia"
_GPUS, _FROM, _BELOW = "sm_arch", "cuda_version_lower_bound", "cuda_version_upper_bound"
_HEAD = {
    "$schema": "https://variants-schema.wheelnext.dev/peps/850/v0.2.0.json",
    "default-priorities": {"namespace": [_NAMESPACE]},
    "providers": {
        _NAMESPACE: {
            "requires": ["nvidia-variant-provider"],
            "plugin-api": "nvidia_variant_provider.plugin:NvidiaVariantPlugin",
        }
    },
}
_WORD = re.compile(r"[0-9a-z_.]+")
_CUDA_VALUE = re.compile(r"([0-9]{1,2})(?:\.([0-9]{1,2}))?")


def split_label(file: str) -> tuple[str, str | None]:
    """The name without the variant's label, which is all that `packaging` takes, and the label."""
    *parts, last = file.removesuffix(".whl").split("-")
    # A build tag starts with a digit, and a Python tag with a letter.
    has_label = len(parts) == 6 or (len(parts) == 5 and re.match(r"[a-z]+[0-9]", parts[2]))
    if file.endswith(".whl") and has_label and _WORD.fullmatch(last):
        return f"{'-'.join(parts)}.whl", last
    return file, None


@dataclass(frozen=True)
class Properties:
    """To whom a variant is offered. A machine must match one value of each feature."""

    values: tuple[tuple[str, str, str], ...]  # namespace, feature and value, sorted

    @classmethod
    def of(cls, gpus: Iterable[Arch], cudas: Iterable[Cuda]) -> Self:
        """Of several `cudas` the oldest is the floor, and the others raise its rank."""
        values = {(_NAMESPACE, _GPUS, f"{gpu.plain.code}_real") for gpu in gpus}
        return cls(tuple(sorted(values | {(_NAMESPACE, _FROM, str(cuda)) for cuda in cudas})))

    @classmethod
    def from_json(cls, table: Any) -> Self:
        values = []
        for namespace, features in _table(table, "a variant").items():
            for feature, listed in _table(features, f"'{namespace}'").items():
                is_list = isinstance(listed, list) and listed
                if not is_list or not all(
                    isinstance(v, str) and _WORD.fullmatch(v) for v in listed
                ):
                    raise ValueError(f"'{feature}' is not a list of words such as \"90_real\"")
                if not _WORD.fullmatch(namespace) or not _WORD.fullmatch(feature):
                    raise ValueError(f"'{namespace} :: {feature}' is not the name of a feature")
                values += [(namespace, feature, value) for value in listed]
        return cls(tuple(sorted(set(values))))

    def to_json(self) -> dict[str, dict[str, list[str]]]:
        table: dict[str, dict[str, list[str]]] = {}
        for namespace, feature, value in self.values:
            table.setdefault(namespace, {}).setdefault(feature, []).append(value)
        return table

    @property
    def gpu_values(self) -> list[str]:
        return self._of(_GPUS)

    @property
    def lower_bounds(self) -> list[Cuda]:
        return self._cudas(_FROM)

    @property
    def oldest_cuda(self) -> Cuda | None:
        """Of a driver to which it is offered."""
        return min(self.lower_bounds, default=None)

    @property
    def unknown_features(self) -> list[str]:
        known = {(_NAMESPACE, feature) for feature in (_GPUS, _FROM, _BELOW)}
        return [" :: ".join(key) for key in sorted({v[:2] for v in self.values} - known)]

    def takes_gpu(self, gpu: Arch) -> bool:
        return not self.gpu_values or not set(self.gpu_values).isdisjoint(values_matching(gpu))

    def takes_driver(self, cuda: Cuda) -> bool:
        is_new_enough = not self._of(_FROM) or any(cuda >= c for c in self._cudas(_FROM))
        is_old_enough = not self._of(_BELOW) or any(cuda < c for c in self._cudas(_BELOW))
        return is_new_enough and is_old_enough

    def rank(self, gpu: Arch, cuda: Cuda) -> tuple[Cuda, int]:
        """Among those that match, the highest wins. A tie goes to the label that sorts first."""
        nearest = (-n for n, value in enumerate(values_matching(gpu)) if value in self.gpu_values)
        reached = (floor for floor in self._cudas(_FROM) if floor <= cuda)
        return max(reached, default=Cuda(0)), next(nearest, -99)

    def _of(self, feature: str) -> list[str]:
        return [value for *key, value in self.values if key == [_NAMESPACE, feature]]

    def _cudas(self, feature: str) -> list[Cuda]:
        found = filter(None, map(_CUDA_VALUE.fullmatch, self._of(feature)))
        return [Cuda(int(match[1]), int(match[2] or 0)) for match in found]

    def __str__(self) -> str:
        features = (
            f"{feature if namespace == _NAMESPACE else f'{namespace} {feature}'} {' '.join(values)}"
            for namespace, table in self.to_json().items()
            for feature, values in table.items()
        )
        return ", ".join(features) or "no properties"


def values_matching(gpu: Arch) -> list[str]:
    """Best first. No value means one GPU alone, as an `a` target does, or leaves Tegra out."""
    reals = (f"{gpu.major}{minor}_real" for minor in range(gpu.minor, -1, -1))
    return [*reals, f"{gpu.major}0_virtual"]


def write_variants(variants: Mapping[str, Properties]) -> str:
    """A wheel's own file has one label. The index's has all those of a version."""
    table = {label: variants[label].to_json() for label in sorted(variants)}
    return json.dumps({**_HEAD, "variants": table}, indent=2) + "\n"


def read_variant(content: bytes) -> tuple[str, Properties]:
    """The label and properties in a wheel's own file. Raises ValueError with the fault."""
    try:
        fields = _table(json.loads(content), "it")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    variants = _table(fields.get("variants"), "'variants'")
    if len(variants) != 1:
        raise ValueError(f"it has {len(variants)} variants, not one")
    ((label, table),) = variants.items()
    properties = Properties.from_json(table)
    if not _WORD.fullmatch(label) or (label == NULL_LABEL) == bool(properties.values):
        raise ValueError(f"'{label}' is no label for a variant with {properties}")
    if not isinstance(fields.get("$schema"), str):
        raise ValueError("it names no '$schema'")
    ranked = _table(fields.get("default-priorities"), "'default-priorities'").get("namespace")
    for namespace in properties.to_json():
        if not isinstance(ranked, list) or namespace not in ranked:
            raise ValueError(f"'default-priorities' lacks the namespace '{namespace}'")
    return label, properties


def _table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value
