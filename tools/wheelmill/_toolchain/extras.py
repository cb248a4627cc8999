"""Show a build the toolchain packages that it asked for, and not those that CMake runs on."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from wheelmill._base.errors import StepError

_SEARCHED = ("include/", "lib/", "share/")
# The compiler has its own copies of these.
_RUNTIME = re.compile(r"lib(gcc|stdcxx|gomp)(-ng)?|_openmp_mutex")


def link_extras(prefix: Path, specs: Iterable[str], view: Path) -> None:
    """Fill `view` with links to the files of those packages, and of all that they depend on."""
    records = (json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json"))
    installed = {record["name"]: record for record in records}
    waiting = list(specs)
    while waiting:
        name = re.split(r"[\s=<>!~\[]", waiting.pop().rpartition("::")[2].strip())[0].lower()
        if _RUNTIME.fullmatch(name) or not (record := installed.pop(name, None)):
            continue
        waiting += _dependencies(Path(record["extracted_package_dir"]))
        for file in record["files"]:
            if file.startswith(_SEARCHED) and not (view / file).is_symlink():
                (view / file).parent.mkdir(parents=True, exist_ok=True)
                (view / file).symlink_to(prefix / file)


def _dependencies(package: Path) -> list[str]:
    """The lock holds none, so the installed record has none either."""
    try:
        return list(json.loads((package / "info/index.json").read_bytes()).get("depends", ()))
    except FileNotFoundError:
        message = f"{package} is gone. Run `wheelmill cache prune toolchains`, and build again."
        raise StepError(message) from None
