"""Word the exception that would declare a gap to be on purpose."""

import glob
import json
import re
from collections.abc import Iterator, Sequence

from wheelmill._profile.gpu_support import Unit
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.cuda import Cuda
from wheelmill._wheel.record import GpuException

_MAX_TABLES = 8
_KERNELS_TRIED = 3
_IDENTIFIER = re.compile(r"[A-Za-z_]\w{3,}")


def name_of(unit: Unit) -> str:
    if unit.fatbin.source:
        return unit.fatbin.source
    if not unit.fatbin.kernels:
        return "an unread fatbin"
    kernel = min(unit.working_kernels or unit.fatbin.kernels)
    return f"the file with {short_name(demangle(kernel))}"


def declaration(
    group: Sequence[Unit], library_units: Sequence[Unit], cuda: Cuda | None = None
) -> str:
    """TOML for units with the same targets, selecting none of their library's others."""
    targets = tuple(sorted({target for unit in group for target in unit.fatbin.targets}))
    tables: list[str] = []
    for selectors in selectors_for(group, library_units):
        if len(tables) == _MAX_TABLES:
            tables.append("# and more: run again after adding these, or widen a pattern")
            break
        table = GpuException(targets, "WHY", **selectors, cuda=cuda).to_table()
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())
        tables.append("\n".join(["[[tool.wheelmill.gpu-exceptions]]", *lines]))
    return "If that is on purpose, add to pyproject.toml, with your reason:\n" + "\n".join(tables)


def selectors_for(group: Sequence[Unit], library_units: Sequence[Unit]) -> Iterator[dict[str, str]]:
    if group[0].is_loose:
        yield from ({"library": unit.library.path} for unit in group)  # a pattern already
        return
    library = glob.escape(group[0].library.path)
    if len(group) == len(library_units):
        yield {"library": library}
        return
    for source in dict.fromkeys(unit.fatbin.source for unit in group):
        if source:
            yield {"source": glob.escape(source)}
    chosen = set(map(id, group))
    others = "\n".join(_all_kernels(unit) for unit in library_units if id(unit) not in chosen)
    left = [unit for unit in group if not unit.fatbin.source and unit.fatbin.kernels]
    while left:
        word = _telling_word(left, others)
        yield {"library": library, "kernel": f"*{word}*"}
        left = [unit for unit in left if word not in _all_kernels(unit)]


def _telling_word(units: Sequence[Unit], others: str) -> str:
    """A part of the first unit's kernel names that most units share, and no other has."""
    kernels = sorted(units[0].fatbin.kernels)
    texts = [_all_kernels(unit) for unit in units]
    unique = [kernel for kernel in kernels if kernel not in others][:_KERNELS_TRIED]
    words = dict.fromkeys(w for kernel in unique for w in _IDENTIFIER.findall(demangle(kernel)))
    telling = [word for word in words if word in texts[0] and word not in others]
    fallback = (unique or kernels)[0]
    return max(telling, key=lambda word: sum(word in text for text in texts), default=fallback)


def _all_kernels(unit: Unit) -> str:
    return "\n".join(unit.fatbin.kernels)
