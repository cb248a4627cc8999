"""What the interpreter and the C library give to every library, whether or not it links them.

tools/dev/make_system_table.py writes system_symbols.json. Its symbols are parted by spaces.

    python   {the versions that export them: symbols}
    glibc    {the first version that has them in a library which Python links: symbols}
    apart    {a library that Python does not link: symbols}
    musl     symbols
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import Version

OLDEST_GLIBC = Version("2.17")  # the table cannot tell those before it apart


@dataclass(frozen=True)
class SystemSymbols:
    pythons: frozenset[str]  # that the table knows, such as 3.12 and 3.14t
    pythons_with: dict[str, frozenset[str]]
    first_glibc: dict[str, Version]
    apart_in: dict[str, str]
    of_musl: frozenset[str]


@cache
def system_symbols() -> SystemSymbols:
    table = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    pythons = {frozenset(key.split()): text for key, text in table["python"].items()}
    glibcs = {Version(key): text for key, text in table["glibc"].items()}
    return SystemSymbols(
        frozenset().union(*pythons),
        {name: key for key, text in pythons.items() for name in text.split()},
        {name: key for key, text in glibcs.items() for name in text.split()},
        {name: key for key, text in table["apart"].items() for name in text.split()},
        frozenset(table["musl"].split()),
    )
