"""Stand-ins for NVIDIA's libraries, with which torch can be imported.

A stub never answers. Whatever calls one is ended, and the build is done again with a whole torch.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from wheelmill._base.process import run
from wheelmill._toolchain.workshop import Toolchain

# Every stand-in holds these words, and a called stub prints them.
MARK = "wheelmill's slim torch has only a stand-in for"
JOURNAL_VARIABLE = "WHEELMILL_JOURNAL"  # names the build's journal, to which a stub adds a line
_SYMBOL = re.compile(r"(?m)^ *\d+: \w+ +\w+ (\w+) +(\w+) +\w+ .*?(\w+) ([^@\s]+)(?:@+(\S+).*)?$")
_SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static void called(void) {
  const char* path = getenv(JOURNAL);
  FILE* journal = path ? fopen(path, "a") : NULL;
  if (journal) {
    fputs("[\"stand-in\", \"" LIBRARY "\"]\n", journal);
    fclose(journal);
  }
  fputs("error: " MARK " " LIBRARY ". For a whole torch: --no-adjust slim-torch\n", stderr);
  _exit(1);
}
"""
# The C++ runtime reads these while it throws, so they are whole objects.
_TYPE_INFO = """
extern void* _ZTVN10__cxxabiv117__class_type_infoE[];
void* {name}[] = {{_ZTVN10__cxxabiv117__class_type_infoE + 2, "{type}"}};
"""


def write_placeholder(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # To the linker this is an empty script, which it lists among the files that it read.
    path.write_text(f"/* {MARK} {path.name} */\n", encoding="utf-8")


def write_stubs(users: Iterable[Path], placeholders: Iterable[Path], toolchain: Toolchain) -> None:
    """Make a library of each placeholder that `users` load, with the symbols that they want."""
    places = {path.name: path for path in placeholders}
    defined: set[str] = set()
    wanted: dict[str, set[tuple[str, str]]] = defaultdict(set)  # by library: name and version
    for user in (*users, *toolchain.prefix.glob("lib/libstdc++.so.6")):
        command: list[str | Path] = [toolchain.tool("readelf"), "-WdV", "--dyn-syms", user]
        text = run(command, what=f"Reading {user.name}", env={})
        owners = _version_owners(text)
        needed = places.keys() & re.findall(r"\(NEEDED\).*\[(.+)\]", text)
        for library in needed:
            wanted[library] |= set()
        for _, binding, section, name, version in _SYMBOL.findall(text):
            if section != "UND":
                defined.add(name)
            elif version and owners.get(version) in needed:
                wanted[owners[version]].add((name, version))
            elif not version and binding == "GLOBAL" and not re.match("_?Py", name):
                # Nothing says whose it is, and any library that is loaded with this one will do.
                for library in needed:
                    wanted[library].add((name, ""))
    for library, symbols in wanted.items():
        missing = {(name, version) for name, version in symbols if version or name not in defined}
        _compile(places[library], sorted(missing), toolchain)


def _version_owners(text: str) -> dict[str, str]:
    """The library that each needed version is asked of."""
    _, *parts = re.split(r"File: (\S+) +Cnt:", text)
    return {
        version: library
        for library, versions in zip(parts[::2], parts[1::2], strict=True)
        for version in re.findall(r"Name: (\S+)", versions)
    }


def _compile(library: Path, symbols: list[tuple[str, str]], toolchain: Toolchain) -> None:
    macros = {"MARK": MARK, "JOURNAL": JOURNAL_VARIABLE, "LIBRARY": library.name}
    lines = [*(f'#define {name} "{text}"' for name, text in macros.items()), _SOURCE]
    versions: dict[str, str] = defaultdict(str)
    for name, version in dict(symbols).items():
        versions[version] += f"{name}; "
        if name.startswith("_ZTI"):
            lines.append(_TYPE_INFO.format(name=name, type=name.removeprefix("_ZTI")))
        else:
            lines.append(f'void {name}(void) __attribute__((alias("called")));')
    versions.pop("", None)
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "stub.c")).write_text("\n".join(lines), encoding="utf-8")
        flags = ["-shared", "-fPIC", "-fno-builtin", f"-Wl,-soname,{library.name}"]
        if versions:
            nodes = (f"{version} {{ global: {names}}};\n" for version, names in versions.items())
            (script := Path(folder, "versions")).write_text("".join(nodes), encoding="utf-8")
            flags.append(f"-Wl,--version-script={script}")
        what, env = f"Making a stub of {library.name}", {"PATH": str(toolchain.cc.parent)}
        run([toolchain.cc, *flags, source, "-o", library], what=what, env=env)
