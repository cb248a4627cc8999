"""How long each source took to compile. A project keeps these to make its shards even."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from wheelmill._base.files import write_text
from wheelmill._base.stored import StoredFormat

TIMES_FILE = "compile-times.json"
# By each source's path in its project, the seconds of one core. For CUDA, that is for each GPU.
Times = Mapping[str, float]
SECONDS = TypeAdapter(dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]])
_FORMAT = StoredFormat(1, "Delete it, or take it from a sharded build again.")


def read_times(folder: Path) -> dict[str, Times]:
    """By package."""
    if not (file := folder / TIMES_FILE).is_file():
        return {}
    return _FORMAT.read(
        file,
        file.read_bytes(),
        lambda fields: {
            name: SECONDS.validate_python(times) for name, times in fields["packages"].items()
        },
    )


def write_times(folder: Path, packages: Mapping[str, Times]) -> None:
    listed = {name: dict(sorted(times.items())) for name, times in sorted(packages.items())}
    write_text(folder / TIMES_FILE, _FORMAT.to_json({"packages": listed}))


def longest(*measured: Times) -> dict[str, float]:
    """A compile that found some of its steps in the cache was quicker than it usually is."""
    names = {name for times in measured for name in times}
    return {name: max(times.get(name, 0) for times in measured) for name in sorted(names)}
