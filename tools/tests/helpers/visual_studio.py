"""A stand-in for Visual Studio under wine, since MSVC cannot be had there.

Its cl, link and lib note their arguments, and pass them to clang-cl and lld-link, which take the
same. So nvcc, CMake and setuptools are the real ones, and the DLLs load. It has no C runtime: a few
declarations serve CUDA's headers, and what calls the runtime is left unresolved, and never run.
"""

from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.files import write_text
from wheelmill._build.compile.shim_setup import as_windows_program
from wine import Wine, install_for_windows, windows_path

VERSION = "14.44.35207"
_TOOL = r"""
import os, re, subprocess, sys
name, words = os.path.basename(sys.argv[0])[:-4].lower(), sys.argv[1:]
if not words:
    print("Compiler Version 19.44.35207 for x64", file=sys.stderr)
    sys.exit(0)

def spelled(word):
    if not word.startswith("@"):
        return subprocess.list2cmdline([word])
    data = open(word[1:].strip('"'), "rb").read()
    return data.decode("utf-16" if data.startswith(b"\xff\xfe") else "utf-8-sig")

words.sort(key=lambda word: word.startswith("@"))  # a /link in a file ends with that file
line, note = " ".join(" ".join(map(spelled, words)).splitlines()), os.urandom(8).hex()
with open(rf"{calls}\{{note}}", "w", encoding="utf-8") as file:
    file.write(f"{{name}} {{line}}")
start = "lib"
if name == "cl":
    start = "clang --driver-mode=cl -fms-compatibility-version=19.44.35207 -fuse-ld=link"
    start += " -U__clang__ -w /GS- /Zc:threadSafeInit-"
    start += " /clang:-fkeep-persistent-storage-variables"  # as MSVC keeps the fatbin
elif name == "link":
    entry = "/noentry" if re.search(r"(?i)[-/]dll\b", line) else "/entry:main /subsystem:console"
    start = f"lld-link /force:unresolved /nodefaultlib {{entry}}"
    line = re.sub(r'"?[^\s"]*cuda(rt|rt_static|devrt)\.lib"?', "", line)  # they need a C runtime
    line = re.sub(r"\S*manifest\.res", "", line)  # rc and mt do nothing here
sys.exit(subprocess.call(rf'"{zig}" {{start}} {{line}}', close_fds=False))
"""
_RUNTIME_HEADER = """
#pragma once
#include <stddef.h>
#define _CRTIMP
#define _ACRTIMP
#define __CRTDECL __cdecl
typedef long clock_t;
typedef struct _iobuf FILE;
#ifdef __cplusplus
extern "C" {
unsigned short _byteswap_ushort(unsigned short);
unsigned long _byteswap_ulong(unsigned long);
unsigned long long _byteswap_uint64(unsigned long long);
int atexit(void (*)());
void exit(int);
double _j0(double), _j1(double), _jn(int, double), _y0(double), _y1(double), _yn(int, double);
}
template <class T> bool isinf(T);
template <class T> bool isnan(T);
template <class T> bool isfinite(T);
namespace std {
template <class T, class> using _Common_float_type_t = T;
template <bool, class T = void> using enable_if_t = T;
template <class> constexpr bool is_arithmetic_v = true;
template <class T> T&& forward(T&);
}
#endif
"""
_HEADERS = (
    *("assert.h", "crtdefs.h", "ctype.h", "math.h", "stdio.h", "stdlib.h", "string.h", "time.h"),
    *("cmath", "cstdarg", "cstdlib", "new", "utility"),
)
_LIBRARIES = (
    *("kernel32", "user32", "gdi32", "winspool", "shell32", "ole32", "oleaut32", "uuid"),
    *("comdlg32", "advapi32"),
)
# wine sets this variable for itself, whatever it is given.
_WHEELMILL = """
import os, sys
os.environ["ProgramFiles(x86)"] = sys.argv.pop(1)
from wheelmill._cli import main
sys.exit(main())
"""
_PROMPT = """@echo off
set VCToolsVersion={version}
set VSCMD_VER=17.14.0
set VSCMD_ARG_TGT_ARCH=x64
set VCToolsRedistDir={redist}
set INCLUDE={include}
set LIB={lib}
set PATH={bin};%PATH%
"""


@dataclass(frozen=True)
class Studio:
    folder: Path
    wine: Wine

    @property
    def tools(self):
        return self.folder / f"Visual Studio/VC/Tools/MSVC/{VERSION}"

    def wheelmill(self, *words, cwd, env=()):
        """From an ordinary prompt, on a machine with this Visual Studio and an sccache."""
        env, sccache = dict(env), windows_path(self.folder / "packages/bin")
        path = filter(None, (env.get("WINEPATH"), self.wine.env()["WINEPATH"], sccache))
        command = ("python", "-c", _WHEELMILL, self.folder, *words)
        return self.wine.run(*command, cwd=cwd, env=env | {"WINEPATH": ";".join(path)})

    def take_calls(self):
        """The command lines since the last time."""
        files = list(self.folder.glob("calls/*"))
        calls = [file.read_text("utf-8") for file in files]
        for file in files:
            file.unlink()
        return calls


def install_studio(folder, wine):
    studio, python = Studio(folder, wine), windows_path(wine.python / "python.exe")
    install_for_windows(folder / "packages", "ziglang", "sccache")
    zig, programs = folder / "packages/ziglang/zig.exe", studio.tools / "bin/Hostx64/x64"

    def write_program(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_windows_program(text, python))

    (folder / "calls").mkdir()
    tool = _TOOL.format(calls=windows_path(folder / "calls"), zig=windows_path(zig))
    for name in ("cl", "link", "lib"):
        write_program(programs / f"{name}.exe", tool)
    for name in ("rc", "mt"):
        write_program(programs / f"{name}.exe", "")
    vswhere = folder / "Microsoft Visual Studio/Installer/vswhere.exe"
    write_program(vswhere, f"print({windows_path(folder / 'Visual Studio')!r})")
    write_text(studio.tools / "include/corecrt.h", _RUNTIME_HEADER)
    for name in _HEADERS:
        write_text(studio.tools / "include" / name, "#include <corecrt.h>\n")
    for name in _LIBRARIES:
        write_text(studio.tools / f"lib/{name}.lib", "!<arch>\n")
    prompt = _PROMPT.format(
        version=VERSION,
        redist=windows_path(folder / "redist"),
        include=";".join(map(windows_path, (studio.tools / "include", zig.parent / "lib/include"))),
        lib=windows_path(studio.tools / "lib"),
        bin=windows_path(programs),
    )
    script = folder / "Visual Studio/VC/Auxiliary/Build/vcvarsall.bat"
    write_text(script, prompt.replace("\n", "\r\n"))
    return studio
